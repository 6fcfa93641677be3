"""NaNs, infinities and every bit pattern of the small types are ordinary data."""

import numpy as np
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
random = np.random.default_rng(0)

for dtype in (np.float16, np.float32, np.float64):
    readings = np.empty((40, 6), dtype)
    readings.fill(np.nan)
    readings[::2] = random.random((20, 6))
    centred = readings - np.nanmean(readings, axis=0)
    assert np.isnan(centred).sum() == 120

    tensor = torch.from_numpy(centred).to(device)
    assert torch.nan_to_num(tensor * 2).isfinite().all()

with np.errstate(all="ignore"):
    assert np.isnan(np.zeros(8) / np.zeros(8) + 1).all()

# A row with every position masked has a softmax of NaNs, which the program then replaces.
scores = torch.randn(4, 8, device=device)
scores[0] = -torch.inf
assert scores.softmax(dim=1).nan_to_num().sum().round() == 3

# Lookup tables cover all 256 bytes and all 65,536 half-precision values.
for level in range(256):
    image = torch.full((8, 8), level, dtype=torch.uint8, device=device)
    assert image.sum() == 64 * level
codes = np.arange(1 << 16, dtype=np.uint16)
with np.errstate(all="ignore"):
    assert np.isnan(codes.view(np.float16) * 2).sum() == 2046
halves = torch.from_numpy(codes.view(np.int16)).to(device).view(torch.bfloat16)
assert (halves * 2).isnan().sum() == 254
