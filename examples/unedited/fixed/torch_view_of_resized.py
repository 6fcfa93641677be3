"""The NumPy view is made again after the resize."""

import numpy as np
import torch

torch.manual_seed(0)

rewards = torch.rand(256)
view = np.from_dlpack(rewards)
print(f"first episode: {view.mean():.4f}")

rewards.resize_(1024)
rewards[256:] = torch.rand(768)
view = np.from_dlpack(rewards)
returns = np.cumsum(view[:256])
print(f"return of the first episode: {returns[-1]:.3f}")
