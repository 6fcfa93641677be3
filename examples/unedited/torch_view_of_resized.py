"""A NumPy view made through DLPack still points at the memory that `resize_` freed."""

import numpy as np
import torch

torch.manual_seed(0)

rewards = torch.rand(256)  # allocated
view = np.from_dlpack(rewards)
print(f"first episode: {view.mean():.4f}")

rewards.resize_(1024)  # freed
rewards[256:] = torch.rand(768)
returns = np.cumsum(view[:256])  # used
print(f"return of the first episode: {returns[-1]:.3f}")
