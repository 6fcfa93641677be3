"""PyTorch's CUDA graphs. These run with a quota of 320 MiB."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.frameworks.cuda.machine import controls, current_mode
from tests.frameworks.cuda.stream_tools import foreign_stream, slow_gpu
from tests.frameworks.cuda.tensors import MIB, data, holds, raw


def dropout_and_a_tensor_larger_than_any_before():
    x, graph = data(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.nn.functional.dropout(x)  # allocates its random state on the default stream
        large = raw(200 * MIB)
        y = large.view(torch.float32)[-len(x) :].copy_(x)
    graph.replay()
    assert holds(y, 1)


def another_thread_allocates_in_mid_capture():
    x, graph, loader = data(1), torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def prefetch():
        with torch.cuda.stream(loader):
            raw(5 * MIB)
            return raw(40 * MIB).view(torch.float32)[: len(x)]

    with ThreadPoolExecutor(1) as pool, slow_gpu():
        with torch.cuda.graph(graph):
            batch = pool.submit(prefetch).result()
            y = batch.copy_(x).clone()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            assert holds(y, 1)
        torch.cuda.synchronize()
        assert holds(batch, 1), "a fill landed after the replay"


def a_tiny_capture_after_a_peak_reserves_little():
    raw(280 * MIB)
    x, graph = data(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.clone()
    assert torch.cuda.memory_reserved() <= 64 * MIB
    graph.replay()
    assert holds(y, 1)
    del graph, x, y
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def a_capture_uses_the_warm_ups_memory_and_races_no_fill():
    x, graph, stream = data(1), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with slow_gpu():
        with torch.cuda.stream(stream):
            raw(200 * MIB)
            graph.capture_begin()
            y = raw(200 * MIB).view(torch.float32)[: len(x)].copy_(x)
            graph.capture_end()
        graph.replay()
        assert holds(y, 1)
        torch.cuda.synchronize()
        assert holds(y, 1)


def running_out_of_memory_leaves_the_capture_whole():
    x, graph, refused = data(1), torch.cuda.CUDAGraph(), False
    with torch.cuda.graph(graph):
        held = raw(200 * MIB)
        try:
            raw(200 * MIB)
        except torch.OutOfMemoryError:
            refused = True
        y = x.clone()
    graph.replay()
    assert refused and holds(y, 1) and len(held)


def two_threads_capture_at_once_into_pools_of_their_own():
    x, together = data(1), threading.Barrier(2, timeout=60)

    def capture(source):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            together.wait()
            scratch = source.clone()
            y = scratch.clone()
            together.wait()
            graph.capture_end()
        return graph, y

    with ThreadPoolExecutor(2) as pool:
        captures = list(pool.map(capture, [x, x]))
    while captures:
        others = [data(7) for _ in range(20)]
        graph, y = captures.pop()
        graph.replay()
        assert holds(y, 1) and all(holds(other, 7) for other in others)
        del graph, y, others
        torch.cuda.empty_cache()
    del x
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def a_graph_outlives_the_stream_that_captured_it():
    x, graph = data(1), torch.cuda.CUDAGraph()
    with (
        foreign_stream() as handle,
        torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(handle)),
    ):
        y = x.clone().clone()
    graph.replay()
    del graph
    assert holds(y, 1)
    del x, y
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def a_steady_loop_asks_about_captures_only_with_poison():
    raw(MIB)
    if standin := controls():
        before = standin.calls("cuStreamGetCaptureInfo")
        for _ in range(100):
            raw(MIB)
        asked = standin.calls("cuStreamGetCaptureInfo") - before
        assert asked == 0 if current_mode() == "plain" else asked >= 100
