"""Tensors start unwritten, and are then filled in each of the usual ways."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
source = torch.randn(32, 32, device=device)
order = torch.randperm(32, device=device)

by_out = torch.empty_like(source)
torch.add(source, 0, out=by_out)

by_resizing_out = source.new_empty(0)
torch.cat(source.chunk(4), out=by_resizing_out)

by_copy = source.new_empty(4).resize_(32, 32).copy_(source)

by_index = torch.empty_like(source)
by_index[order[:16]] = source[order[:16]]
by_index.index_copy_(0, order[16:], source[order[16:]])

by_scatter = torch.empty_like(source).scatter(0, order[:, None].expand(32, 32), source[order])

by_mask = torch.empty_like(source)
by_mask[source > 0] = source[source > 0]
by_mask.masked_scatter_(source <= 0, source[source <= 0])

# With a beta of zero, `addmm` ignores the values of its first argument.
by_product = torch.addmm(torch.empty_like(source), source, torch.eye(32, device=device), beta=0)

by_numpy = torch.empty(32, 32)
by_numpy.numpy()[:] = source.cpu().numpy()

for filled in (by_out, by_resizing_out, by_copy, by_index, by_scatter, by_mask, by_product):
    assert torch.allclose(filled, source)
assert torch.equal(by_numpy, source.cpu())

for dtype in (torch.float16, torch.bfloat16, torch.int64, torch.bool):
    assert torch.empty(100, dtype=dtype, device=device).fill_(1).sum() == 100
    assert torch.empty(100, dtype=dtype, device=device).zero_().sum() == 0
    assert torch.empty(100, dtype=dtype, device=device).bernoulli_(0.5).sum() > 20

# Moving and converting a layer copies its unwritten weights, which are initialised afterwards.
layer = nn.utils.skip_init(nn.Linear, 32, 32).to(device, torch.float64)
nn.init.orthogonal_(layer.weight)
nn.init.zeros_(layer.bias)
assert torch.isclose(layer(source.double()).norm(), source.double().norm())
