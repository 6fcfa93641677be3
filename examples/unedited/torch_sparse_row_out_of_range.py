"""A sparse update has user ids that start at one, so `+=` adds a row past the table."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
USERS, GENRES = 50, 12

user_ids = torch.arange(1, USERS + 1, device=device).repeat(4)
genres = torch.randint(GENRES, user_ids.shape, device=device)
minutes = 90 * torch.rand(user_ids.shape, device=device)

indices = torch.stack([user_ids, genres])
today = torch.sparse_coo_tensor(indices, minutes, (USERS, GENRES), check_invariants=False)
watched = torch.zeros(USERS, GENRES, device=device)  # allocated
watched += today  # used
print(f"recorded {watched.sum().item():.0f} of {minutes.sum().item():.0f} minutes")
