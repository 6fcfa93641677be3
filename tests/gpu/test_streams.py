"""The events and waits that reuse costs, and what a capture is spared."""

import threading

import pytest

from arena_core.sizes import KIB, MIB
from tests.support.brokers import eventually
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine
from tests.support.rig import POISON, CudaRig

pytestmark = pytest.mark.standin

FORBIDDEN_IN_A_CAPTURE = (
    "cuStreamSynchronize",
    "cuCtxSynchronize",
    "cuStreamQuery",
    "cuEventSynchronize",
    "cuEventQuery",
    "cuLaunchKernel",
    "cuMemsetD32Async",
    "cuMemUnmap",
)


class Handle:
    def __init__(self, handle):
        self.handle = handle


def test_one_stream_reuses_its_memory_at_once_with_no_event(driver_controls):
    with LocalEngine("0", POISONED) as engine, driver_controls.hold():
        side = engine.device.new_stream()
        block, first = engine.take(KIB, stream=side.handle)
        events = driver_controls.calls("cuEventRecord")
        for _ in range(10):
            engine.heap.drop(block, 0)
            block, address = engine.take(KIB, stream=side.handle)
            assert address == first
        assert driver_controls.calls("cuEventRecord") == events
        assert driver_controls.pending() >= 10


def test_another_stream_reuses_it_behind_one_event_and_no_wait(driver_controls):
    with LocalEngine("0") as engine, driver_controls.hold():
        side = engine.device.new_stream()
        block, address = engine.take(2 * MIB)
        engine.heap.drop(block, 0)
        before = driver_controls.calls("cuStreamWaitEvent"), driver_controls.synchronizations()
        assert engine.take(2 * MIB, stream=side.handle)[1] == address
        after = driver_controls.calls("cuStreamWaitEvent"), driver_controls.synchronizations()
        assert after == (before[0] + 1, before[1])


def test_a_program_may_go_through_any_number_of_streams(driver_controls):
    with LocalEngine("0", POISONED) as engine:
        for _ in range(400):
            stream = engine.access.streams.note(engine.device.new_stream())
            engine.heap.drop(engine.take(64 * KIB, stream=stream)[0], 0)
        assert engine.source.held == 2 * MIB
        assert len(engine.heap.known_streams()) <= 34


@pytest.mark.parametrize("policy", [PLAIN, POISONED, DEBUG], ids=["plain", "poison", "debug"])
@pytest.mark.parametrize("declared", [False, True])
def test_a_capture_sees_no_forbidden_call(policy, declared, driver_controls):
    with LocalEngine("0", policy) as engine:
        heap, rig = engine.heap, CudaRig(engine.device)
        stream, side = engine.device.new_stream(), engine.device.new_stream()
        shared = [engine.take(KIB)[0] for _ in range(2)]
        for block in shared:
            heap.record_stream(block, side.handle)
        with driver_controls.hold():
            engine.device.fill(heap.info(shared[0]).address, KIB, b"\1", side.handle)
            heap.drop(shared[0], 0)
        if declared:
            heap.captures.begin()
        before = list(map(driver_controls.calls, FORBIDDEN_IN_A_CAPTURE))
        with rig.capturing(stream) as graph:
            for _ in range(3):
                heap.drop(engine.take(KIB, stream=stream.handle)[0], 0)
                heap.scopes.reset(0, False)
            engine.take(8 * MIB, stream=stream.handle)
            assert engine.source.held > 8 * MIB
            assert engine.trim() == 0 and engine.corruptions() == []
            assert list(map(driver_controls.calls, FORBIDDEN_IN_A_CAPTURE)) == before
        if declared:
            heap.captures.end()
        graph.replay(stream)


def test_a_detected_capture_is_released_by_the_frameworks_callback(driver_controls):
    with LocalEngine("0", POISONED) as engine:
        heap, rig = engine.heap, CudaRig(engine.device)
        engine.reserve(MIB)
        heap.captures.expect(capture := heap.captures.create())
        with rig.capturing(engine.stream) as graph:
            block, address = engine.take(KIB)
            engine.device.fill(address, KIB, b"\0", engine.stream.handle)
            heap.drop(block, 0)
        heap.captures.expect(0)
        graph.replay(engine.stream)
        assert (engine.trim(), rig.peek(address, KIB)) == (0, {0})
        heap.captures.release(capture)
        rig.finish()
        assert (rig.peek(address, KIB), engine.trim()) == ({POISON}, 2 * MIB)


def test_the_legacy_stream_is_left_alone_while_a_blocking_stream_captures(driver_controls):
    with LocalEngine("0", POISONED) as engine:
        rig, legacy = CudaRig(engine.device), engine.device.handle_of(0)
        blocking = Handle(rig.call("cuStreamCreate", 0))
        block, address = engine.take(KIB, stream=legacy)
        engine.device.fill(address, KIB, b"\0", legacy)
        with rig.capturing(blocking):
            assert engine.device.capturing(legacy)
            engine.heap.drop(block, 0)
        engine.heap.collect()
        rig.finish()
        assert rig.peek(address, KIB) == {POISON}
        rig.call("cuStreamDestroy", blocking.handle)


def test_close_does_not_destroy_the_event_that_a_trim_waits_on(driver_controls):
    with LocalEngine("0") as engine:
        engine.heap.drop(engine.take(KIB)[0], 0)
        waits = driver_controls.calls("cuEventSynchronize")
        trim = threading.Thread(target=engine.trim)
        close = threading.Thread(target=engine.segments.close_heap, args=[0])
        with CudaRig(engine.device).stalled(engine.stream):
            trim.start()
            eventually(lambda: driver_controls.calls("cuEventSynchronize") > waits)
            close.start()
            close.join(0.1)
            assert engine.heap.usable
        trim.join()
        close.join()
