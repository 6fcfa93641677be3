"""The PyTorch hook on the stand-in. It cannot be undone, so test_children.py runs these apart."""

import contextlib
import ctypes
import gc
import random
import re
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from arena_client.hooks import torch_limits
from benchmarks.peers import import_cupy
from tests.contract.rig import KIB, MIB, POISON, bits, overlap, span, warnings
from tests.hooks.pluggable import SOURCE, TORCH, Pluggable


@pytest.fixture(scope="module")
def installed():
    return Pluggable()


@pytest.fixture
def pt(installed):
    installed.stream = 0
    torch_limits.warn.cache_clear()
    yield installed
    installed.shadow_cpu_tensors(False)


@pytest.fixture
def hooked(pt, open_cuda):
    with contextlib.ExitStack() as stack:

        def hook(**options):
            arena = open_cuda(**options)
            stack.enter_context(arena.use("torch"))
            return arena

        yield hook


def words(rig, tensor):
    rig.finish()
    return rig.peek(*span(tensor))


@contextlib.contextmanager
def graph_capture(pt, rig, stream, pool):
    """What torch.cuda.graph does, in its order."""
    pt.call_empty_cache()
    pt.stream = stream.handle
    pt.call_begin_pool(pool)
    try:
        with rig.capturing(stream) as graph:
            yield graph
    finally:
        pt.call_end_pool(pool)
        pt.stream = 0


def test_the_signatures_are_those_in_pytorchs_header():
    header = TORCH / "include/torch/csrc/cuda/CUDAPluggableAllocator.h"
    declared = "".join(header.read_text().split())
    members = re.findall(r"^std::function<.*?;", SOURCE.read_text(), re.M | re.S)
    assert len(members) == 7
    assert ["".join(each.split()) in declared for each in members] == [True] * 7
    for setter in re.findall(r"void (set_(?!alloc|free)\w+)", SOURCE.read_text()):
        assert f"void{setter}(" in declared


def test_a_freed_tensor_is_poisoned_and_a_live_one_is_not(hooked, pt, rig, streams):
    arena = hooked(poison=True)
    stream = streams[0]
    with arena.step():
        live, freed = pt.tensor(KIB, stream.handle), pt.tensor(KIB, stream.handle)
        for each in (live, freed):
            rig.write(stream, each, 1)
        freed.free()
    arena.reset()
    assert (words(rig, live), words(rig, freed)) == ({bits(1)}, {POISON})
    assert arena.stats().survivors == 1
    assert pt.tensor(0).ptr == 0


@pytest.mark.parametrize("poison", [False, True])
def test_record_stream_delays_reuse_and_poison(hooked, pt, rig, poison, streams):
    hooked(poison=poison)
    main, side = streams[0], streams[1]
    source, result = pt.tensor(KIB, main.handle), pt.tensor(KIB, main.handle)
    rig.write(main, source, 1)
    rig.follow(side, main)
    rig.copy(side, result, source)
    pt.call_record_stream(source.ptr, side.handle)
    source.free()
    rig.write(main, pt.tensor(KIB, main.handle), 2)
    main.synchronize()
    assert words(rig, result) == {bits(1)}


def test_threads_allocate_on_their_own_streams(hooked, pt, rig, streams):
    arena = hooked(poison=True)

    def work(seed):
        generator, stream, held = random.Random(seed), streams[seed], []
        for _ in range(60):
            held.append(pt.tensor(4 * generator.randrange(1, 100_000), stream.handle))
            rig.write(stream, held[-1], seed)
            if len(held) > 8:
                tensor = held.pop(generator.randrange(8))
                stream.synchronize()
                assert rig.peek(*span(tensor)) == {bits(seed)}
                tensor.free()
        return held

    with ThreadPoolExecutor(4) as pool:
        done = list(pool.map(work, range(4)))
    for held in done:  # on a thread that did not allocate them
        for each in held:
            each.free()
    assert arena.stats().live_bytes == 0


def test_a_warm_allocation_takes_no_gil(hooked, pt):
    arena = hooked(poison=True)
    pt.tensor(KIB).free()
    libc, thread = ctypes.PyDLL(None), ctypes.c_uint64()  # its calls keep the GIL
    deadline = (ctypes.c_long * 2)()
    libc.clock_gettime(0, deadline)
    deadline[0] += 30
    assert libc.pthread_create(ctypes.byref(thread), None, pt.library.churn, None) == 0
    assert libc.pthread_timedjoin_np(thread, None, deadline) == 0
    assert arena.stats().allocations == 101


def test_exhaustion_is_pytorchs_own_error_and_training_carries_on(hooked, pt):
    arena = hooked(quota="16MiB")
    pt.shadow_cpu_tensors(True)
    for count in (8 * MIB, 1 << 50):
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory"):
            torch.empty(count)
    with pytest.raises(torch.OutOfMemoryError, match="quota"):
        torch.ones(3 * MIB, requires_grad=True).sum().backward()
    layer = torch.nn.Linear(64, 64)
    layer(torch.ones(8, 64)).sum().backward()
    assert (layer.bias.grad == 8).all() and arena.stats().live_bytes >= 2 * 64 * 64 * 4


def test_cupy_and_pytorch_share_one_budget(hooked, pt):
    cupy, arena = import_cupy(), hooked(quota="16MiB")
    with arena.use("cupy"):
        cycle = [cupy.empty(12 * MIB, "uint8")]
        with pytest.raises(RuntimeError, match="OutOfMemoryError"):
            pt.tensor(12 * MIB)
        gc.disable()
        try:
            cycle.append(cycle)
            del cycle
            tensor = pt.tensor(12 * MIB)
        finally:
            gc.enable()
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(12 * MIB, "uint8")
        tensor.free()
        assert cupy.empty(12 * MIB, "uint8").data.ptr == tensor.ptr


@pytest.mark.parametrize("poison", [False, True])
def test_a_graph_keeps_its_memory_until_its_pool_is_released(
    hooked, pt, rig, caplog, poison, streams
):
    hooked(poison=poison, quota="32MiB")
    stream, replays, source = streams[0], streams[1], pt.tensor(MIB)
    graphs = []
    for _ in range(2):  # they share a pool
        with graph_capture(pt, rig, stream, pool=1) as graph:
            scratch, output = pt.tensor(MIB), pt.tensor(MIB)
            rig.copy(stream, scratch, source)
            rig.copy(stream, output, scratch)
            scratch.free()
        graphs.append((graph, scratch, output))
    assert len(warnings(caplog, "capture")) == poison
    pt.call_release_pool(1)

    others = [pt.tensor(MIB, stream.handle) for _ in range(24)]
    assert not any(overlap(span(each), span(scratch)) for each in others)
    rig.finish()
    rig.write(replays, source, 5)
    graph.replay(replays)
    assert words(rig, output) == {bits(5)}
    with pytest.raises(RuntimeError, match="OutOfMemoryError"):
        others += (pt.tensor(MIB, stream.handle) for _ in range(99))

    pt.call_release_pool(1)
    assert words(rig, scratch) == {POISON if poison else bits(5)}
    assert words(rig, output) == {bits(5)}
    assert pt.tensor(MIB).ptr == scratch.ptr


def test_a_release_waits_for_a_replay_and_outputs_follow_its_stream(hooked, pt, rig, streams):
    hooked(poison=True)
    stream, replays, results = streams[0], streams[1], [pt.tensor(KIB) for _ in "ab"]
    with graph_capture(pt, rig, stream, pool=2):
        scratch, output = pt.tensor(KIB), pt.tensor(KIB)
        scratch.free()
    rig.finish()
    for each in (scratch, output):  # as a replay would, on the user's stream
        rig.write(replays, each, 3)
    pt.stream = replays.handle
    pt.call_release_pool(2)
    stream.synchronize()
    rig.copy(replays, results[0], output)
    output.free()
    stream.synchronize()
    assert (words(rig, scratch), words(rig, results[0]), words(rig, output)) == (
        {POISON},
        {bits(3)},
        {POISON},
    )


def test_a_graph_may_die_during_another_capture(hooked, pt, rig, streams):
    hooked(poison=True)
    stream = streams[0]
    with graph_capture(pt, rig, stream, pool=3) as first:
        scratch = pt.tensor(KIB)
        rig.write(stream, scratch, 1)
        scratch.free()
    first.replay(stream)
    with graph_capture(pt, rig, stream, pool=4):
        pt.call_release_pool(3)
        rig.write(stream, pt.tensor(KIB), 2)
    assert words(rig, scratch) == {POISON}


def test_a_capture_gets_room_for_what_the_warm_up_used(hooked, pt, rig, streams):
    hooked()
    stream = streams[0]
    pt.tensor(100 * MIB).free()
    torch.cuda.reset_peak_memory_stats(0)
    with graph_capture(pt, rig, stream, pool=5):
        pt.tensor(100 * MIB)
        with pytest.raises(RuntimeError, match=r"cannot grow during a capture.*reserve"):
            pt.tensor(500 * MIB)


def test_a_capture_gets_room_for_the_cublas_workspaces_of_a_new_stream(hooked, pt, rig, streams):
    hooked()
    for _ in ("forward", "backward"):
        pt.tensor(32 * MIB, streams[1].handle)  # the warm-up's, which PyTorch keeps
    pt.tensor(MIB, streams[1].handle).free()
    with graph_capture(pt, rig, streams[0], pool=6):
        made = [pt.tensor(nbytes) for nbytes in (MIB, 32 * MIB, MIB, 32 * MIB, MIB)]
    assert all(each.ptr for each in made)


def test_a_reclaiming_step_takes_its_own_threads_and_autograds_tensors(hooked, pt, rig):
    arena = hooked(poison=True)
    with ThreadPoolExecutor(1) as loader, arena.step(reclaim=True):
        own, loaded = pt.tensor(4 * KIB), loader.submit(pt.tensor, 4 * KIB).result()
        libc, thread = ctypes.CDLL(None), ctypes.c_uint64()
        libc.pthread_create(ctypes.byref(thread), None, pt.library.allocate_once, None)
        libc.pthread_join(thread, None)
        assert arena.stats().live_blocks == 3
    assert [each.address for each in arena._engine.live_blocks()] == [loaded.ptr]
    owners = [pt.tensor(4 * KIB, arena.stream.handle) for _ in range(4)]
    for each in owners:
        rig.write(arena.stream, each, 1)
    own.free()
    assert [words(rig, each) for each in owners] == [{bits(1)}] * 4
    assert (arena.stats().stale_frees, arena.stats().live_blocks) == (1, 5)


def test_debug_mode_names_the_line_of_an_overrun(hooked, pt, rig):
    arena = hooked(debug=True)
    tensor = pt.tensor(KIB, arena.stream.handle)
    tensor.nbytes += 4
    rig.write(arena.stream, tensor, 1)
    tensor.free()
    with pytest.raises(Exception, match=r"(?s)overrun.*test_debug_mode_names"):
        arena.reset()


def test_the_everyday_statistics(hooked, pt, monkeypatch):
    from torch.cuda import max_memory_allocated, memory_allocated, memory_reserved

    hooked(quota="64MiB")
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch._C, "_cuda_emptyCache", pt.call_empty_cache, raising=False)
    pt.tensor(MIB)
    pt.tensor(20 * MIB).free()
    torch.cuda.reset_accumulated_memory_stats(0)
    assert (memory_allocated(0), max_memory_allocated(0)) == (MIB, 21 * MIB)
    assert memory_reserved(0) >= 21 * MIB
    torch.cuda.empty_cache()
    assert memory_reserved(0) == 2 * MIB < torch.cuda.max_memory_reserved(0)
    torch.cuda.reset_peak_memory_stats(0)
    assert (max_memory_allocated(0), memory_allocated(1)) == (MIB, 0)
    with pytest.raises(RuntimeError):
        pt.tensor(100 * MIB)
    assert re.search(r"(?s)OOMs: 1 .*Allocated memory +\| +1024 KiB", torch.cuda.memory_summary(0))


def test_torch_accelerator_sees_the_arena_too(hooked, pt, monkeypatch):
    hooked()
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    monkeypatch.setattr(torch._C, "_cuda_emptyCache", pt.call_empty_cache, raising=False)
    tensor = pt.tensor(MIB)
    assert torch.accelerator.memory_allocated(0) == MIB
    tensor.free()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_reserved(0) == 0


def test_what_cannot_work_is_turned_off_with_one_warning(hooked, caplog, monkeypatch):
    hooked()
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    for _ in range(2):
        torch.backends.cudnn.benchmark = True
        with torch.backends.cudnn.flags(benchmark=True):
            assert not torch.backends.cudnn.benchmark
        assert not torch.backends.cudnn.benchmark
        assert torch.cuda.memory_snapshot() == []
        torch.cuda.set_per_process_memory_fraction(0.5, 0)
        with pytest.raises(RuntimeError, match="another process"):
            torch.ones(1).untyped_storage()._share_cuda_()
    assert ForkingPickler.dumps(torch.ones(1))  # CPU tensors are shared as ever
    for topic in ("cuDNN", "snapshots", "fraction", "another process"):
        assert len(warnings(caplog, topic)) == 1


def test_compiled_code_runs_without_graphs(hooked, caplog, monkeypatch):
    hooked()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)  # or the import fails
    from torch._inductor.compile_fx import cudagraphify

    options = {"device_index": 0, "stack_traces": [], "is_backward": False, "is_inference": True}
    assert [cudagraphify(sum, **options)([1, n]) for n in (2, 3)] == [3, 4]
    assert len(warnings(caplog, "torch.compile")) == 1


def test_arenas_take_turns_and_tensors_outlive_them(hooked, pt, shared_broker):
    outer = hooked()
    with shared_broker("cuda-fd").connect() as inner:
        with inner.use("torch"):
            tensor = pt.tensor(KIB)
        pt.tensor(2 * KIB)
        assert (inner.stats().live_bytes, outer.stats().live_bytes) == (KIB, 2 * KIB)
    tensor.free()
    assert inner._engine.holders() == 0
    with pytest.raises(RuntimeError, match="cuda:1, because it has no arena"):
        pt.tensor(KIB, gpu=1)
    outer.close()
    with pytest.raises(RuntimeError, match="it is closed"):
        pt.tensor(KIB)
