"""Which driver calls a poison fill becomes."""

import contextlib

import pytest

from arena_core.devices import open_device
from arena_core.devices.cuda.device import CudaDevice
from arena_core.errors import DeviceError
from arena_core.sizes import KIB, MIB
from arena_kernels import CompileError
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine
from tests.support.rig import POISON, CudaRig, warnings

pytestmark = pytest.mark.standin

NOT_SUPPORTED, LAUNCH_OUT_OF_RESOURCES = 801, 701
CALLS = {"launches": "cuLaunchKernel", "memsets": "cuMemsetD32Async", "copies": "cuMemcpyHtoDAsync"}


@pytest.fixture
def counting(driver_controls):
    @contextlib.contextmanager
    def expect(**counts):
        before = {kind: driver_controls.calls(name) for kind, name in CALLS.items()}
        waits = driver_controls.synchronizations()
        yield
        made = {kind: driver_controls.calls(name) - before[kind] for kind, name in CALLS.items()}
        assert made == dict.fromkeys(CALLS, 0) | counts
        assert driver_controls.synchronizations() == waits

    return expect


@pytest.fixture
def no_kernels(monkeypatch):
    def refuse(_):
        raise CompileError("NVRTC could not be loaded")

    monkeypatch.setattr(CudaDevice, "_kernels", property(refuse))


def cleared(engine, size, flags=0):
    _, address = engine.take(size, flags=flags)
    engine.device.fill(address, size, b"\0", engine.stream.handle)
    return address, size


def words(*spans):
    rig = CudaRig(open_device("0"))
    rig.finish()
    return set().union(*(rig.peek(*each) for each in spans))


@pytest.mark.parametrize(("count", "launches"), [(2, 1), (200, 1), (201, 1), (450, 3)])
def test_many_spans_take_one_launch_for_every_two_hundred(counting, count, launches):
    with LocalEngine("0", POISONED) as engine:
        dead, live = [], []
        for number in range(count):
            dead.append(cleared(engine, 256 * (1 + number * 37 % 150)))
            live.append(cleared(engine, 256, flags=1))
        with counting(launches=launches, memsets=count % 200 == 1):
            engine.heap.scopes.reset(0, False)
        assert (words(*dead), words(*live)) == ({POISON}, {0})


def test_one_span_takes_one_memset(counting):
    with LocalEngine("0", POISONED) as engine:
        dead = cleared(engine, MIB)
        with counting(memsets=1):
            engine.heap.scopes.reset(0, False)
        assert words(dead) == {POISON}


def test_poison_off_takes_nothing(counting):
    with LocalEngine("0", PLAIN) as engine, counting():
        engine.take(MIB)
        engine.heap.scopes.reset(0, False)


def test_the_kernel_stands_in_for_a_memset_that_fails(counting, driver_controls):
    with LocalEngine("0", POISONED) as engine:
        dead = cleared(engine, MIB)
        driver_controls.fail_next("cuMemsetD32Async", NOT_SUPPORTED)
        with counting(memsets=1, launches=1):
            engine.heap.scopes.reset(0, False)
        engine.raise_deferred()
        assert words(dead) == {POISON}


def test_with_no_kernel_each_span_takes_a_memset(counting, no_kernels, caplog):
    with LocalEngine("0", POISONED) as engine:
        dead = [cleared(engine, KIB) for _ in range(3)]
        with counting(memsets=3):
            engine.heap.scopes.reset(0, False)
        assert words(*dead) == {POISON}
    assert len(warnings(caplog, "no kernel")) == 1


def test_with_no_memset_either_it_is_copied_in_4_mib_chunks(counting, no_kernels, driver_controls):
    with LocalEngine("0", POISONED) as engine:
        dead, live = cleared(engine, 8 * MIB + 256), cleared(engine, 256, flags=1)
        driver_controls.fail_next("cuMemsetD32Async", NOT_SUPPORTED)
        with counting(memsets=1, copies=3):
            engine.heap.scopes.reset(0, False)
        engine.raise_deferred()
        assert (words(dead), words(live)) == ({POISON}, {0})


def test_debug_mode_does_not_start_without_its_kernel(no_kernels):
    with pytest.raises(DeviceError, match="debug mode needs its check kernel"):
        LocalEngine("0", DEBUG)


@pytest.mark.parametrize("backend", ["cuda-fd"])
@pytest.mark.parametrize("mode", ["lease"])
def test_a_fill_that_fails_in_a_free_is_raised_at_the_next_step(open_arena, driver_controls):
    arena = open_arena(poison=True)
    x = arena.alloc(KIB)
    driver_controls.fail_next("cuMemsetD32Async", NOT_SUPPORTED)
    driver_controls.fail_next("cuLaunchKernel", LAUNCH_OUT_OF_RESOURCES)
    x.free()
    with pytest.raises(DeviceError, match="LAUNCH_OUT_OF_RESOURCES"):
        arena.reset()
    arena.reset()
