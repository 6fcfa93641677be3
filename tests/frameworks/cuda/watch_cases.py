"""What `run --watch` gives a program whose tensors PyTorch's own allocator places."""

import time

import pytest
import torch

import arena_client as ac
from arena_cli.brokers import status_of
from arena_client.memory import pausing
from arena_client.runtime.base import existing_runtimes
from tests.frameworks.cuda import programs_cases, streams_cases, unavailable_cases
from tests.frameworks.cuda.tensors import MIB, data, holds, raw


def _runtime():
    raw(1)
    [runtime] = [each for each in existing_runtimes() if each.device.queues_work]
    return runtime


def _await_equal_figures(broker):
    """Wait until the broker counts just what PyTorch has reserved."""
    deadline = time.monotonic() + 20
    while (counted := status_of(broker, 20).reserved_bytes) != torch.cuda.memory_reserved():
        assert time.monotonic() < deadline, (counted, torch.cuda.memory_reserved())
        time.sleep(0.01)


def _stale(tensor):
    """Return a tensor on the same memory that does not keep it alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return torch.empty(0, device="cuda").set_(storage)


def ordinary_programs():
    assert unavailable_cases.tensor_ipc() and unavailable_cases.mem_pool()
    assert torch.cuda.get_allocator_backend() == "native"
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(100))
    names = """mlp record_stream graph graph_side_stream_and_shared_pool graph_training_step
        graph_random storage_resize_save_load lazy_clone oom_observer snapshot"""
    for name in names.split():
        getattr(programs_cases, name)()


def the_first_allocation_is_in_a_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        raw(MIB)
    graph.replay()


def poison():
    stale = _stale(data(1))
    assert stale.cpu().isnan().all()
    assert torch.empty(5 * MIB + 1, device="cuda").cpu().isnan().all()
    streams_cases.a_gradient_from_a_side_stream_is_read_after_its_free()
    streams_cases.tensors_outlive_an_external_stream()

    source, graph = data(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone()
    graph.replay()
    output = _stale(result)
    del result  # as torch.compile does with a graph's outputs, which it goes on using
    assert holds(output, 2)


def a_leak_and_a_read_of_a_freed_tensor():
    tensor = data(1)  # allocated
    stale = _stale(tensor)
    del tensor
    stale.sum()  # used
    weight, kept = torch.zeros(4, device="cuda", requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    for _ in range(20):
        kept.append(torch.ones(MIB // 4, device="cuda"))  # leaked
        optimizer.step()


def a_quota_of_256_mib():
    broker = _runtime().session.path
    kept = [raw(40 * MIB) for _ in range(4)]
    _await_equal_figures(broker)
    with pytest.raises(torch.OutOfMemoryError, match="quota"):
        raw(150 * MIB)
    _await_equal_figures(broker)
    del kept[1:]
    kept.append(raw(150 * MIB))  # which fits once the cache has been emptied
    _await_equal_figures(broker)
    with pytest.raises(ac.ArenaError, match="under --watch"):
        pausing.pause(_runtime())
    del kept[0]
    torch.cuda.empty_cache()
    _await_equal_figures(broker)


def a_neighbour_and_the_job_take_each_others_idle_memory():
    broker, kept = _runtime().session.path, data(3)
    most = status_of(broker, 20).capacity * 3 // 5
    raw(most)
    assert torch.cuda.memory_reserved() >= most
    with ac.connect(broker) as neighbour:
        block = neighbour.alloc(most)
        assert torch.cuda.memory_reserved() < most and holds(kept, 3)
        with pytest.raises(torch.OutOfMemoryError):
            raw(most)
        block.free()
        raw(most)
        assert neighbour.stats().reserved_bytes < most
