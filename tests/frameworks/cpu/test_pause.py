"""Pauses in the middle of real PyTorch training on the CPU."""

import contextlib

import pytest
import torch


def train(interlude):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(4):
        loss = model(torch.randn(4, 8, 32)).square().mean()
        with interlude():  # the activations are live here
            pass
        loss.backward()
        optimizer.step()
        with interlude():
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses, [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize("policy", [{}, {"poison": True}, {"debug": True}], ids=str)
def test_training_is_bit_identical_across_pauses(open_host, policy):
    expected, arena = train(contextlib.nullcontext), open_host(**policy)
    with arena.use("torch"):
        assert train(arena.paused) == expected
    assert arena.stats().allocations > 100 and arena.findings() == []


def test_a_tensor_can_be_discarded_and_none_can_be_made_while_paused(open_host):
    arena = open_host(poison=True)
    with arena.use("torch"):
        cache, weights = torch.zeros(999, dtype=torch.float32), torch.ones(9)
        with arena.paused(discard=[cache]), pytest.raises(RuntimeError, match="is paused"):
            torch.empty(4)
        assert cache.isnan().all() and weights.sum() == 9
