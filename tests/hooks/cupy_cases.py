"""The real CuPy on the stand-in, as far as it goes with no runtime. See test_children.py."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from benchmarks.peers import import_cupy, memory_pool
from tests.contract.rig import KIB, MIB, POISON, bits, overlap, warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*ExternalStream:DeprecationWarning")

cupy = import_cupy()


class Memory:
    """An array as the rig takes it."""

    def __init__(self, array):
        self.ptr, self.nbytes = self.span = array.data.ptr, array.nbytes


@pytest.fixture(autouse=True)
def previous():
    pool = memory_pool(cupy)
    cupy.cuda.set_allocator(pool.malloc)
    return pool


def on(stream):
    return cupy.cuda.ExternalStream(stream.handle)


def test_arrays_come_from_the_arena_on_every_thread(open_cuda, previous):
    arena = open_cuda()
    with arena.use("cupy"), ThreadPoolExecutor(1) as pool:
        held = [cupy.empty(KIB, "uint8"), pool.submit(cupy.empty, KIB, "uint8").result()]
        assert cupy.empty(0).data.ptr == 0
    outside = cupy.empty(KIB, "uint8")
    assert (arena.stats().live_bytes, previous.used_bytes()) == (2 * KIB, outside.nbytes)
    held.clear()
    assert arena.stats().live_bytes == 0


def test_poison_follows_the_work_on_the_current_stream(open_cuda, rig, streams):
    arena = open_cuda(poison=True)
    stream = streams[0]
    with arena.use("cupy"), on(stream):
        source, result = cupy.empty(KIB, "float32"), cupy.empty(KIB, "float32")
        freed = Memory(source)
        rig.write(stream, freed, 1)
        rig.copy(stream, Memory(result), freed)
        del source
    arena.stream.synchronize()
    rig.finish()
    assert (rig.peek(*Memory(result).span), rig.peek(*freed.span)) == ({bits(1)}, {POISON})


def test_only_a_reclaiming_step_takes_arrays_and_a_late_free_is_harmless(open_cuda):
    arena = open_cuda()
    with arena.use("cupy"):
        with arena.step():
            state = cupy.empty(KIB)
        with arena.step(reclaim=True):
            stale = cupy.empty(KIB)
        owner = cupy.empty(KIB)
        assert owner.data.ptr == stale.data.ptr
        del stale
    live = {each.address for each in arena._engine.live_blocks()}
    assert live == {state.data.ptr, owner.data.ptr}
    assert (arena.stats().survivors, arena.stats().stale_frees) == (1, 1)


def test_exhaustion_is_cupys_own_error_after_collecting_garbage(open_cuda):
    with open_cuda(quota="16MiB").use("cupy"):
        cycle = [cupy.empty(12 * MIB, "uint8")]
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="16,777,216") as raised:
            cupy.empty(12 * MIB, "uint8")
        assert isinstance(raised.value.__cause__, ac.OutOfMemoryError)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(1 << 60, "uint8")
        gc.disable()
        try:
            cycle.append(cycle)
            del cycle
            cupy.empty(12 * MIB, "uint8")
        finally:
            gc.enable()


@pytest.mark.parametrize("poison", [False, True])
def test_a_capture_allocates_from_room_made_before_it(open_cuda, rig, monkeypatch, poison, streams):
    arena = open_cuda(poison=poison)
    stream, graphs = streams[0], []
    with contextlib.ExitStack() as capturing:

        def begin_capture(self):
            graphs.append(capturing.enter_context(rig.capturing(stream)))

        monkeypatch.setattr(cupy.cuda.Stream, "begin_capture", begin_capture)
        with arena.use("cupy"), on(stream) as current:
            cupy.cuda.Stream.begin_capture(current)
            scratch, output = Memory(cupy.empty(MIB, "uint8")), cupy.empty(2 * MIB, "uint8")
            rig.write(stream, Memory(output), 4)
            with pytest.raises(ac.CaptureError, match="reserve"):
                cupy.empty(500 * MIB, "uint8")
            capturing.close()
            assert not overlap(Memory(cupy.empty(MIB, "uint8")).span, scratch.span)
    assert cupy.cuda.Stream.begin_capture is begin_capture
    graphs[0].replay(streams[1])
    rig.finish()
    assert rig.peek(*Memory(output).span) == {bits(4)}


def test_after_close_cupy_is_told_once_and_carries_on(open_cuda, previous, caplog):
    arena = open_cuda()
    with arena.use("cupy"):
        kept = cupy.empty(KIB)
        arena.close()
        late = [cupy.empty(KIB) for _ in range(2)]
    assert previous.used_bytes() == 2 * late[0].nbytes
    assert len(warnings(caplog, "closed")) == 1
    del kept
    assert arena._engine.holders() == 0


def test_a_raw_view_is_a_cupy_array_on_the_current_stream(open_cuda, streams):
    arena = open_cuda()
    storage, stream = arena.empty((4, 8), "float16"), streams[0]
    with on(stream):
        view = storage.cupy()
    assert (view.data.ptr, view.shape, view.dtype) == (storage.ptr, (4, 8), np.float16)
    assert stream.handle in arena._engine.streams_of(storage._id)


def test_from_array_waits_for_the_current_stream(open_cuda, rig, streams):
    arena = open_cuda()
    stream = streams[0]
    with arena.use("cupy"), on(stream):
        array = cupy.empty((2, 3), "float32")
        rig.write(stream, Memory(array), 6)
        assert arena.from_array(array).read().tolist() == [[6] * 3] * 2


def test_debug_mode_explains_cupys_arrays_and_names_an_overrun(open_cuda):
    arena = open_cuda(debug=True, quarantine=0)
    view = arena.zeros((4, 8)).cupy()
    arena.reset()
    with arena.use("cupy"):
        unwritten = cupy.empty((4, 8), "float32")
        assert unwritten.data.ptr == view.data.ptr
        told = [arena.explain(each[1:, ::2]) for each in (view, unwritten)]
        assert [(each.verdict, each.count) for each in told] == [
            ("reclaimed", 0),
            ("uninitialised", 12),
        ]
        arena._device.fill(unwritten.data.ptr + unwritten.nbytes, 1, b"x", arena.stream.handle)
        arena.stream.synchronize()
        del unwritten
        with pytest.raises(ac.CorruptionError, match=r"(?s)overrun.*unwritten = cupy.empty"):
            arena.reset()
