"""CuPy programs that open their own arena, and enter ``arena.use("cupy")``."""

import gc
import inspect
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import arena_client as ac
from arena_client.memory.handles import handle_of
from tests.frameworks.cuda.probing import overlap, serving, watch_warnings, where, words, write
from tests.support.rig import KIB, MIB, POISON, bits


def _stream():
    return cupy.cuda.Stream(non_blocking=True)


def arrays_come_from_the_arena_on_every_thread():
    with serving() as arena:
        with arena.use("cupy"), ThreadPoolExecutor(1) as pool:
            held = [cupy.empty(KIB, "uint8"), pool.submit(cupy.empty, KIB, "uint8").result()]
            assert cupy.empty(0).data.ptr == 0
        outside = cupy.empty(KIB, "uint8")
        assert arena.stats().live_bytes == 2 * KIB
        assert cupy.get_default_memory_pool().used_bytes() == outside.nbytes
        held.clear()
        assert arena.stats().live_bytes == 0


def poison_follows_the_work_on_the_current_stream():
    with serving("cupy", poison=True) as arena, _stream() as stream:
        source, result = cupy.empty(KIB, "float32"), cupy.empty(KIB, "float32")
        freed = where(source)
        write(stream, freed, 1)
        result.data.copy_from_async(source.data, source.nbytes)
        del source
        arena.stream.synchronize()
        assert (words(where(result)), words(freed)) == ({bits(1)}, {POISON})


def only_a_reclaiming_step_takes_arrays_and_a_late_free_is_harmless():
    with serving("cupy") as arena:
        with arena.step():
            state = cupy.empty(KIB)
        with arena.step(reclaim=True):
            stale = cupy.empty(KIB)
        owner = cupy.empty(KIB)
        assert owner.data.ptr == stale.data.ptr
        del stale
        live = {each.address for each in arena._runtime.heap.reports.live_blocks()}
        assert live == {state.data.ptr, owner.data.ptr}
        assert (arena.stats().survivors, arena.stats().stale_frees) == (1, 1)


def exhaustion_is_cupys_own_error_after_collecting_garbage():
    with serving("cupy", quota="16MiB"):
        cycle = [cupy.empty(12 * MIB, "uint8")]
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="16,777,216") as raised:
            cupy.empty(12 * MIB, "uint8")
        assert isinstance(raised.value.__cause__, ac.OutOfMemoryError)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(1 << 60, "uint8")
        gc.disable()
        cycle.append(cycle)
        del cycle
        cupy.empty(12 * MIB, "uint8")


def a_graph_keeps_what_its_capture_freed():
    begin_capture = cupy.cuda.Stream.begin_capture
    for poison in (False, True):
        with serving("cupy", poison=poison), _stream() as stream:
            stream.begin_capture()
            scratch, output = where(cupy.empty(MIB, "uint8")), cupy.empty(2 * MIB, "uint8")
            write(stream, where(output), 4)
            graph = stream.end_capture()
            assert not overlap(where(cupy.empty(MIB, "uint8")), scratch)
            stream.synchronize()
            graph.launch(replays := _stream())
            replays.synchronize()
            assert words(where(output)) == {bits(4)}
        assert cupy.cuda.Stream.begin_capture is begin_capture


def after_close_cupy_is_told_once_and_carries_on():
    warnings = watch_warnings()
    with serving("cupy") as arena:
        kept = cupy.empty(KIB)
        arena.close()
        late = [cupy.empty(KIB) for _ in range(2)]
    assert cupy.get_default_memory_pool().used_bytes() == 2 * late[0].nbytes
    assert warnings("closed") == 1
    del kept
    assert arena._runtime.heap.holders() == 0


def a_raw_view_is_a_cupy_array_on_the_current_stream():
    stream = _stream()
    with serving() as arena:
        storage = arena.empty((4, 8), "float16")
        with stream:
            view = storage.cupy()
        assert (view.data.ptr, view.shape, view.dtype) == (storage.ptr, (4, 8), np.float16)
        assert stream.ptr in arena._runtime.heap.streams_of(handle_of(storage).block)


def from_array_waits_for_the_current_stream():
    with serving("cupy") as arena, _stream() as stream:
        array = cupy.empty((2, 3), "float32")
        write(stream, where(array), 6)
        assert arena.from_array(array).read().tolist() == [[6] * 3] * 2


def debug_mode_explains_cupys_arrays_and_names_an_overrun():
    with serving("cupy", debug=True, quarantine=0) as arena:
        view = arena.zeros((4, 8)).cupy()
        arena.reset()
        unwritten, line = cupy.empty((4, 8), "float32"), inspect.currentframe().f_lineno
        assert unwritten.data.ptr == view.data.ptr
        told = [arena.explain(each[1:, ::2]) for each in (view, unwritten)]
        assert [(each.verdict, each.count) for each in told] == [
            ("reclaimed", 0),
            ("uninitialised", 12),
        ]
        memory = where(unwritten)
        memory.nbytes += 4
        write(cupy.cuda.get_current_stream(), memory, 1)
        del unwritten
        with pytest.raises(
            ac.CorruptionError, match=rf"(?s)overrun.*cases.py:{line} in debug_mode"
        ):
            arena.reset()
