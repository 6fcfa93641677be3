"""A module on the GPU that is loaded from a named buffer."""

import pytest
import torch
from torch import nn

import arena_client as ac
from tests.frameworks.cuda.tensors import data, holds


def _network():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


def _state(value):
    model = _network()
    for tensor in model.state_dict().values():
        tensor.fill_(value)
    return model.cuda().state_dict()


def a_graph_of_a_loaded_module_replays_after_a_refresh():
    with ac.spawn("cuda:0", timeout=60) as arena, arena.use("torch"):
        arena.publish("policy", _state(1))
        w, model, graph = arena.attach("policy"), _network(), torch.cuda.CUDAGraph()
        w.load_into(model)
        assert model[2].weight.data_ptr() == w["0.weight"].ptr == w["2.weight"].ptr
        weight, mean = data(0, 64).view(8, 8), data(0, 8)
        arena.publish("policy", _state(2))
        with torch.cuda.graph(graph):
            weight.copy_(model[2].weight)
            mean.copy_(model[1].running_mean)
            with pytest.raises(ac.CaptureError):
                w.refresh()
        for version in (1, 2):
            graph.replay()
            assert holds(weight, version) and holds(mean, version)
            w.refresh()
