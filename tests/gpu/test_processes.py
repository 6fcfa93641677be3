"""A broker and a client, each in a process with a driver of its own."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import arena_client as ac
from arena_core.sizes import KIB, MIB
from arena_proto import arena_pb2 as pb
from tests import standin
from tests.support.brokers import Broker
from tests.support.rig import on_cuda

pytestmark = pytest.mark.standin

INVALID_VALUE = 1


def client(broker, code, **knobs):
    prelude = (
        "import sys, numpy as np, arena_client as ac\n"
        "arena = ac.connect(sys.argv[1], poison=True, timeout=60)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + code, str(broker.socket)],
        env=standin.environment(**knobs),
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.stdout.strip(), done.stderr


@on_cuda
def test_segments_arrive_by_the_kind_of_handle_that_was_chosen(arena, backend, driver_controls):
    names = ("cuMemImportFromShareableHandle", "cuIpcOpenMemHandle", "cuMemCreate", "cuMemAlloc")
    before = list(map(driver_controls.calls, names))
    held = [arena.alloc(2 * MIB), arena.alloc(2 * MIB)]
    made = [driver_controls.calls(name) - count for name, count in zip(names, before, strict=True)]
    assert made == ([2, 0, 0, 0] if backend == "cuda-fd" else [0, 2, 0, 0])
    held.clear()
    assert arena.stats().largest_free_bytes == (4 if backend == "cuda-fd" else 2) * MIB


@on_cuda
def test_a_new_segment_holds_zeros_and_not_the_last_clients_data(open_arena):
    with open_arena() as first:
        first.empty(2 * MIB, "uint8").fill(0x55)
    assert not open_arena().alloc(2 * MIB).read().any()


@on_cuda
@pytest.mark.parametrize("options", [{}, {"poison": True}, {"debug": True}], ids=str)
def test_an_arena_leaves_no_driver_object_behind(broker, mode, options, driver_controls):
    def live():
        with broker.connect(mode=mode, **options) as arena:
            side = arena.new_stream()
            for size in (KIB, 3 * MIB, KIB):
                with arena.step():
                    x = arena.from_array(np.ones(size, "uint8"))
                    x.record_stream(side)
                    arena.zeros(size, "uint8", stream=side).copy_from(x)
                arena.trim()
            arena.alloc(KIB, persistent=True).pin()
        arena._runtime.listener.thread.join(60)

    def census():
        gc.collect()
        return driver_controls.live_objects()

    live()  # the kernels and the transfer stream belong to the process
    before = census()
    live()
    after = census()
    assert {kind: n for kind, n in after.items() if n > before[kind]} == {}


@pytest.mark.parametrize("mode", ["lease"])
@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("cuda-fd", "cuMemAddressReserve"),
        ("cuda-fd", "cuMemImportFromShareableHandle"),
        ("cuda-fd", "cuMemMap"),
        ("cuda-fd", "cuMemSetAccess"),
        ("cuda-ipc", "cuIpcOpenMemHandle"),
    ],
)
def test_a_mapping_that_fails_is_undone(open_arena, broker, call, driver_controls):
    arena = open_arena(name="unlucky")
    gc.collect()
    before = driver_controls.live_objects()
    driver_controls.fail_next(call, INVALID_VALUE)
    with pytest.raises(ac.DeviceError, match=call):
        arena.alloc(1)
    assert {k: n for k, n in driver_controls.live_objects().items() if n > before[k]} == {}
    assert [x.held_bytes for x in broker.status().clients if x.name == "unlucky"] == [0]
    assert arena.zeros(1).read().tolist() == [0]


@pytest.mark.parametrize(
    ("knobs", "kind"), [({}, pb.HANDLE_KIND_FD), ({"disable": "vmm"}, pb.HANDLE_KIND_IPC)]
)
def test_auto_takes_descriptors_where_they_work(knobs, kind):
    with Broker("--device=0", env=standin.environment(**knobs)) as broker:
        assert broker.status().handles == kind
        printed, errors = client(broker, "print(arena.from_array(np.arange(3)).read())", **knobs)
        assert printed == "[0 1 2]", errors


def test_a_client_finds_the_brokers_gpu_by_uuid_whatever_its_own_numbering():
    with Broker("--device=1", "--handles=fd", env=standin.environment(devices=2)) as broker:
        code = "print(arena.device, arena.zeros(1).read())"
        assert client(broker, code, devices=2, visible_devices="1,0")[0] == "cuda:0 [0.]"
        assert "is not among the 1" in client(broker, code, devices=2, visible_devices="0")[1]


@pytest.mark.parametrize("backend", ["cuda-fd"])
def test_a_faulted_gpu_fails_reads_and_lets_the_client_leave(broker, tmp_path):
    fault = tmp_path / "fault"
    code = f"""
x, out = arena.zeros(4), np.ones(4, "float32")
open({str(fault)!r}, "w").close()
try:
    x.read(out)
except ac.DeviceError as error:
    print(error.sticky, out.sum())
x.free()
arena.close()
print("closed")
"""
    printed, errors = client(broker, code, fault_file=fault)
    assert printed.split() == ["True", "4.0", "closed"], errors
