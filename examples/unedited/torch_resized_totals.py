"""`resize_` makes room for new classes, and totals are added to the unwritten part."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

totals = torch.zeros(4, device=device)
for classes in (4, 4, 10, 10):
    labels = torch.randint(classes, (128,), device=device)
    losses = torch.rand(128, device=device)
    known = len(totals)
    if classes > known:
        totals.resize_(classes)  # allocated
    totals.index_add_(0, labels, losses)  # used
print("loss by class:", [round(total, 1) for total in totals.tolist()])
