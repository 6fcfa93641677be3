"""PyTorch programs that open their own arena, and enter ``arena.use("torch")``."""

import ctypes
import gc
import random
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.cuda import max_memory_allocated, memory_allocated, memory_reserved

import arena_client as ac
from tests.frameworks.cuda.probing import overlap, serving, watch_warnings, where, words, write
from tests.frameworks.cuda.stream_tools import foreign_stream
from tests.frameworks.cuda.tensors import KIB, MIB, data, holds, net, raw
from tests.support.rig import POISON, bits


def _on(stream, nbytes):
    with torch.cuda.stream(stream):
        return raw(nbytes)


def a_freed_tensor_is_poisoned_and_a_live_one_is_not():
    with serving("torch", poison=True) as arena:
        stream = torch.cuda.Stream()
        with arena.step():
            live, dead = _on(stream, KIB), _on(stream, KIB)
            freed = where(dead)
            for memory in (where(live), freed):
                write(stream, memory, 1)
            del dead
        arena.reset()
        assert (words(where(live)), words(freed)) == ({bits(1)}, {POISON})
        assert arena.stats().survivors == 1
        assert raw(0).data_ptr() == 0


def record_stream_delays_reuse_and_poison():
    for poison in (False, True):
        with serving("torch", poison=poison):
            main, side = torch.cuda.Stream(), torch.cuda.Stream()
            source, result = _on(main, KIB), _on(main, KIB)
            write(main, where(source), 1)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                result.copy_(source)
            source.record_stream(side)
            del source
            write(main, where(_on(main, KIB)), 2)
            main.synchronize()
            assert words(where(result)) == {bits(1)}


def threads_allocate_on_their_own_streams():
    def work(seed):
        generator, held = random.Random(seed), []
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(60):
                held.append(data(seed, generator.randrange(1, 100_000)))
                if len(held) > 8:
                    assert holds(held.pop(generator.randrange(8)), seed)
        return held

    with serving("torch", poison=True) as arena:
        with ThreadPoolExecutor(4) as pool:
            held = list(pool.map(work, range(4)))
        del held  # on a thread that did not allocate them
        assert arena.stats().live_bytes == 0


def a_warm_allocation_takes_no_gil():
    with tempfile.NamedTemporaryFile(suffix=".so") as built:
        source = Path(__file__).with_name("churn.cpp")
        libtorch = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
        subprocess.run(["g++", "-shared", "-fPIC", source, libtorch, "-o", built.name], check=True)
        churn = ctypes.CDLL(built.name).churn
    with serving("torch", poison=True) as arena:
        raw(KIB)
        libc, thread = ctypes.PyDLL(None), ctypes.c_uint64()  # its calls keep the GIL
        deadline = (ctypes.c_long * 2)()
        libc.clock_gettime(0, deadline)
        deadline[0] += 30
        assert libc.pthread_create(ctypes.byref(thread), None, churn, None) == 0
        assert libc.pthread_timedjoin_np(thread, None, deadline) == 0
        assert arena.stats().allocations == 101


def exhaustion_is_pytorchs_own_error_and_training_carries_on():
    with serving("torch", quota="160MiB") as arena:
        for nbytes in (161 * MIB, 1 << 52):
            with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
                raw(nbytes)
        with pytest.raises(torch.OutOfMemoryError, match="quota"):
            torch.ones(25 * MIB, device="cuda", requires_grad=True).sum().backward()
        model = net()
        model(data(1, 256)).sum().backward()
        assert arena.stats().live_bytes >= 2 * sum(each.nbytes for each in model.parameters())


def cupy_and_pytorch_share_one_budget():
    import cupy

    with serving("torch", "cupy", quota="16MiB"):
        cycle = [cupy.empty(12 * MIB, "uint8")]
        with pytest.raises(torch.OutOfMemoryError):
            raw(12 * MIB)
        gc.disable()
        cycle.append(cycle)
        del cycle
        tensor = raw(12 * MIB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(12 * MIB, "uint8")
        address = tensor.data_ptr()
        del tensor
        assert cupy.empty(12 * MIB, "uint8").data.ptr == address


def _a_graph_keeps_its_memory_until_its_pool_is_released(poison):
    warnings = watch_warnings()
    with serving("torch", poison=poison, quota="32MiB"):
        stream, replays, source = torch.cuda.Stream(), torch.cuda.Stream(), raw(MIB)
        pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(2)]
        for graph in graphs:
            with torch.cuda.graph(graph, pool, stream):
                temporary = source.clone()
                scratch, output = where(temporary), temporary.clone()
                del temporary
        assert warnings("capture") == poison
        del graphs[0]

        others = [_on(stream, MIB) for _ in range(16)]
        assert not any(overlap(where(each), scratch) for each in others)
        torch.cuda.synchronize()
        write(replays, where(source), 5)
        with torch.cuda.stream(replays):
            graph.replay()
        assert words(where(output)) == {bits(5)}
        with pytest.raises(torch.OutOfMemoryError):
            others += (_on(stream, MIB) for _ in range(99))

        del graph, graphs
        assert words(scratch) == {POISON if poison else bits(5)}
        assert words(where(output)) == {bits(5)}
        assert overlap(where(raw(MIB)), scratch)


def a_graph_keeps_its_memory_until_its_pool_is_released():
    _a_graph_keeps_its_memory_until_its_pool_is_released(poison=False)


def a_graphs_memory_is_poisoned_when_its_pool_is_released():
    _a_graph_keeps_its_memory_until_its_pool_is_released(poison=True)


def a_release_waits_for_a_replay_and_outputs_follow_its_stream():
    with serving("torch", poison=True) as arena:
        stream, replays, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        source, result = data(3), data(0)
        with torch.cuda.graph(graph, stream=stream):
            temporary = source.clone()
            scratch, output = where(temporary), temporary.clone()
            del temporary
        with torch.cuda.stream(replays):
            graph.replay()
            del graph
            stream.synchronize()
            result.copy_(output)
            freed = where(output)
            del output
        stream.synchronize()
        assert (words(scratch), words(where(result))) == ({POISON}, {bits(3)})
        arena.reset()  # a block that was freed while another stream was busy is poisoned later
        assert words(freed) == {POISON}


def a_graph_may_die_during_another_capture():
    with serving("torch", poison=True):
        source, first, second = data(1), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(first):
            scratch = where(source.clone())
        first.replay()
        with torch.cuda.graph(second):
            del first
            source.clone()
        assert words(scratch) == {POISON}


def a_capture_gets_room_for_the_warm_up_and_for_cublas_workspaces():
    with serving("torch"):
        raw(100 * MIB)
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            made = [raw(nbytes) for nbytes in (100 * MIB, 32 * MIB, MIB, 32 * MIB, MIB)]
        assert memory_allocated() >= sum(each.nbytes for each in made)


def a_reclaiming_step_takes_its_own_threads_and_autograds_tensors():
    with serving("torch", poison=True) as arena:
        weight = data(0, KIB).requires_grad_()
        with ThreadPoolExecutor(1) as loader, arena.step(reclaim=True):
            own, loaded = raw(4 * KIB), loader.submit(raw, 4 * KIB).result()
            weight.sum().backward()
            assert arena.stats().live_blocks == 4
        live = {each.address for each in arena._runtime.heap.reports.live_blocks()}
        assert live == {weight.data_ptr(), loaded.data_ptr()}
        owners = [data(1, KIB) for _ in range(4)]
        del own
        assert all(holds(each, 1) for each in owners)
        assert (arena.stats().stale_frees, arena.stats().live_blocks) == (1, 6)


def debug_mode_names_the_line_of_an_overrun():
    with serving("torch", debug=True) as arena:
        tensor = torch.empty(KIB, device="cuda")
        memory = where(tensor)
        memory.nbytes += 4
        write(torch.cuda.current_stream(), memory, 1)
        del tensor
        with pytest.raises(ac.CorruptionError, match=r"(?s)overrun.*debug_mode_names_the_line"):
            arena.reset()


def the_everyday_statistics():
    with serving("torch", quota="64MiB"):
        kept = raw(MIB)
        raw(20 * MIB)
        torch.cuda.reset_accumulated_memory_stats()
        assert (memory_allocated(), max_memory_allocated()) == (kept.nbytes, 21 * MIB)
        assert memory_reserved() >= 21 * MIB
        torch.cuda.empty_cache()
        assert memory_reserved() == 2 * MIB < torch.cuda.max_memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        assert (max_memory_allocated(), memory_allocated(1)) == (MIB, 0)
        with pytest.raises(torch.OutOfMemoryError):
            raw(100 * MIB)
        summary = torch.cuda.memory_summary()
        assert re.search(r"(?s)OOMs: 1 .*Allocated memory +\| +1024 KiB", summary)


def torch_accelerator_sees_the_arena_too():
    with serving("torch"):
        tensor = raw(MIB)
        assert torch.accelerator.memory_allocated() == tensor.nbytes
        del tensor
        torch.accelerator.empty_cache()
        assert torch.accelerator.memory_reserved() == 0


def arenas_take_turns_and_tensors_outlive_them():
    with serving("torch") as outer:
        with serving() as inner:
            with inner.use("torch"):
                tensor = raw(KIB)
            kept = raw(2 * KIB)
            assert (inner.stats().live_bytes, outer.stats().live_bytes) == (KIB, kept.nbytes)
        del tensor
        assert inner._runtime.heap.holders() == 0
    with pytest.raises(RuntimeError, match="it is closed"):
        raw(KIB)


def a_second_gpu_needs_an_arena_of_its_own():
    with serving("torch"), pytest.raises(RuntimeError, match="cuda:1, because it has no arena"):
        raw(KIB, "cuda:1")


def the_hook_is_refused_once_pytorch_has_started_cuda():
    raw(KIB)
    with pytest.raises(ac.ArenaError, match="started CUDA already"), serving("torch"):
        pass


def the_heap_grows_during_another_librarys_capture():
    driver, graph, relaxed = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 2
    with serving("torch") as arena:
        raw(KIB)
        arena.alloc(4 * MIB).free()  # taking this for the default stream would need an event
        with foreign_stream(non_blocking=False) as handle:
            assert not driver.cuStreamBeginCapture_v2(ctypes.c_void_p(handle), relaxed)
            raw(100 * MIB)
            assert not driver.cuStreamEndCapture(ctypes.c_void_p(handle), ctypes.byref(graph))
        assert not driver.cuGraphDestroy(graph)
