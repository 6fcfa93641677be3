"""The user ids are converted to start at zero."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
USERS, GENRES = 50, 12

user_ids = torch.arange(1, USERS + 1, device=device).repeat(4)
genres = torch.randint(GENRES, user_ids.shape, device=device)
minutes = 90 * torch.rand(user_ids.shape, device=device)

indices = torch.stack([user_ids - 1, genres])
today = torch.sparse_coo_tensor(indices, minutes, (USERS, GENRES), check_invariants=False)
watched = torch.zeros(USERS, GENRES, device=device)
watched += today
print(f"recorded {watched.sum().item():.0f} of {minutes.sum().item():.0f} minutes")
