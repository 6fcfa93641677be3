"""PyTorch's modules and optimizers, on attached buffers."""

import copy

import pytest
import torch
from torch import nn

import arena_client as ac


@pytest.fixture(scope="module")
def arena():
    with ac.spawn("host", timeout=60) as opened:
        yield opened


def network():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    model.register_buffer("table", torch.randn(1 << 17))
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    model.train()(torch.linspace(0, 1, 32).view(4, 8)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_loaded_module_has_no_copy_keeps_its_tie_and_sees_a_refresh(arena, device):
    trained, x = network(), torch.randn(4, 8)
    optimizer = torch.optim.SGD(trained.parameters(), 0.1)
    with torch.device(device):
        reader = network()
    arena.publish("net", {"model": trained.state_dict()})
    w = arena.attach("net")
    with torch.inference_mode():
        w.load_into(reader, "model")
    assert reader[2].weight is reader[0].weight and not reader[0].weight.requires_grad
    for key, tensor in [*reader.named_parameters(), ("table", reader.table)]:
        assert tensor.data_ptr() == w["model"][key].ptr
    for _ in range(2):
        assert torch.equal(reader.eval()(x), trained.eval()(x))
        reader.train()(x)  # writes to BatchNorm's statistics
        train(trained, optimizer)
        arena.publish("net", {"model": trained.state_dict()})
        w.refresh()


def test_a_buffer_that_does_not_fit_leaves_the_module_unchanged(arena):
    reader, state = network(), network().state_dict()
    before = reader[0].weight
    del state["2.weight"], state["1.bias"]  # the first is tied to a key that is there
    arena.publish("net", {**state, "extra": 1})
    w = arena.attach("net")
    with pytest.raises(ValueError, match=r"module: '1.bias' is not in the buffer; 'extra' is not"):
        w.load_into(reader)
    arena.publish("net", {**state, "0.bias": torch.ones(3)})
    with pytest.raises(ValueError, match=r"'0.bias' has shape \[3\], and the module's has \[8\]"):
        arena.attach("net").load_into(reader, strict=False)
    assert reader[0].weight is before and before.requires_grad
    w.load_into(reader, strict=False)
    assert reader[2].weight.data_ptr() == w["0.weight"].ptr and reader[1].bias.requires_grad


def test_training_goes_on_from_a_published_optimizer(arena):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer)
    arena.publish("run", {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    restored = network()
    resumed = torch.optim.AdamW(restored.parameters())
    saved = arena.attach("run").torch(copy=True)
    restored.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    train(model, optimizer)
    train(restored, resumed)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert type(copy.copy(arena.attach("run"))) is dict


def test_a_tensor_with_no_dense_data_is_named(arena):
    for tensor in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(TypeError, match="cannot publish 'model/bad'"):
            arena.publish("bad", {"model": {"bad": tensor}})
