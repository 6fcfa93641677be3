"""What ``test_standin.py`` runs, each function in a process of its own."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from . import Controls, environment

MIB = 1 << 20
POSIX_FD = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
GLOBAL, THREAD_LOCAL, RELAXED = (cu.CUstreamCaptureMode(mode) for mode in range(3))
KNOBS: dict[str, dict[str, object]] = {}


def scenario(**knobs: object) -> Callable[[Callable[[], None]], Callable[[], None]]:
    def register(function: Callable[[], None]) -> Callable[[], None]:
        KNOBS[function.__name__] = knobs
        return function

    return register


def code(result: Any) -> int:
    return int(result[0])


def ok(result: Any) -> Any:
    assert code(result) == 0, (result[0], Controls().violations())
    return result[1] if len(result) == 2 else result[1:]


def start() -> Controls:
    ok(cu.cuInit(0))
    ok(cu.cuCtxSetCurrent(ok(cu.cuDevicePrimaryCtxRetain(0))))
    return Controls()


def allocate(size: int = 2 * MIB) -> int:
    return int(ok(cu.cuMemAlloc(size)))


def new_stream(*, blocking: bool = False) -> Any:
    return ok(cu.cuStreamCreate(0 if blocking else 1))


def read(address: int) -> int:
    data = bytearray(1)
    ok(cu.cuMemcpyDtoH(data, address, 1))
    return data[0]


def child(name: str, *arguments: str, fds: tuple[int, ...] = (), **knobs: object) -> int:
    command = [sys.executable, "-m", "tests.standin.scenarios", name, *arguments]
    return subprocess.run(command, env=environment(**knobs), pass_fds=fds, check=False).returncode


def create(size: int = 2 * MIB) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = DEVICE
    properties.requestedHandleTypes = POSIX_FD
    return cu.cuMemCreate(size, properties, 0)


def map_handle(handle: Any, access: int = 3) -> int:
    address = int(ok(cu.cuMemAddressReserve(2 * MIB, 0, 0, 0)))
    ok(cu.cuMemMap(address, 2 * MIB, 0, handle, 0))
    ok(cu.cuMemRelease(handle))
    ok(set_access(address, 0, access))
    return address


def set_access(address: int, device: int, access: int = 3) -> Any:
    description = cu.CUmemAccessDesc()
    description.location.type, description.location.id = DEVICE, device
    description.flags = cu.CUmemAccess_flags(access)
    return cu.cuMemSetAccess(address, 2 * MIB, [description], 1)


def enter(device: int) -> Any:
    context = ok(cu.cuDevicePrimaryCtxRetain(device))
    ok(cu.cuCtxSetCurrent(context))
    return context


@scenario(devices=3, visible_devices="GPU-a2,0,7,1", memory=4 * MIB, disable="vmm")
def knobs_and_contexts() -> None:
    assert code(cu.cuDeviceGetCount()) == 3
    ok(cu.cuInit(0))
    assert ok(cu.cuDeviceGetCount()) == 2
    assert [ok(cu.cuDeviceGetUuid(i)).bytes[0] for i in range(2)] == [0xA2, 0xA0]
    assert ok(cu.cuDeviceGetName(32, 0)).startswith(b"Stand-in GPU")
    assert code(cu.cuMemAlloc(1)) == 201
    controls = start()
    address = allocate(3 * MIB)
    assert 0 not in (read(address), read(address + 3 * MIB - 1))
    assert code(cu.cuMemAlloc(2 * MIB)) == 2
    assert code(create()) == 801
    assert code(cu.cuMemsetD32(address + 2, 0, 1)) == 1
    controls.fail_next("cuStreamCreate", 2)
    assert [code(cu.cuStreamCreate(0)) for _ in range(2)] == [2, 0]
    assert controls.calls("cuStreamCreate") == 2
    Path(os.environ["STANDIN_FAULT_FILE"]).touch()
    assert code(cu.cuCtxSynchronize()) == 700


@scenario(devices=0)
def no_device() -> None:
    assert code(cu.cuInit(0)) == 100


@scenario()
def work_is_held_back() -> None:
    controls = start()
    address, event = allocate(), ok(cu.cuEventCreate(0))
    first, second, unrelated = new_stream(), new_stream(), new_stream()
    ok(cu.cuMemsetD8Async(address, 1, 1, first))
    ok(cu.cuEventRecord(event, first))
    ok(cu.cuMemsetD8Async(address, 2, 1, first))
    ok(cu.cuMemsetD8Async(address, 3, 1, unrelated))
    assert read(address) not in (1, 2, 3)
    ok(cu.cuStreamWaitEvent(second, event, 0))
    ok(cu.cuStreamSynchronize(second))
    assert (read(address), controls.pending(), controls.synchronizations()) == (1, 2, 3)
    with controls.hold():
        assert {code(cu.cuStreamQuery(first)) for _ in range(20)} == {600}
    assert [code(cu.cuStreamQuery(first)) for _ in range(8)][-1] == 0
    assert read(address) == 2
    source = bytearray([4])
    ok(cu.cuMemcpyHtoDAsync(address, source, 1, new_stream(blocking=True)))
    source[0] = 5
    assert read(address) == 4
    ok(cu.cuMemFree(address))
    assert (controls.pending(), controls.violations()) == (0, [])


@scenario()
def host_functions_block_only_their_stream() -> None:
    start()
    stream, gate, codes = new_stream(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_: object) -> None:
        gate.wait()
        codes.append(code(cu.cuCtxSynchronize()))

    function = cu.CUhostFn(ctypes.cast(callback, ctypes.c_void_p).value)
    ok(cu.cuLaunchHostFunc(stream, function, 0))
    assert {code(cu.cuStreamQuery(stream)) for _ in range(20)} == {600}
    gate.set()
    ok(cu.cuStreamSynchronize(stream))
    assert codes == [800]


@scenario()
def unmapping_under_queued_work_faults() -> None:
    controls = start()
    address = map_handle(ok(create()))
    ok(cu.cuMemsetD8(address, 0, 1))
    ok(cu.cuMemUnmap(address, 2 * MIB))
    assert code(cu.cuCtxSynchronize()) == code(cu.cuMemAlloc(1)) == 700
    assert "cuMemsetD8: write to unmapped" in controls.violations()[0]


@scenario()
def mapping_calls_wait_for_the_device() -> None:
    controls = start()
    other, address = allocate(), map_handle(ok(create()))
    for call in (lambda: set_access(address, 0), lambda: cu.cuMemUnmap(address, 2 * MIB)):
        ok(cu.cuMemsetD8Async(other, 1, 1, new_stream()))
        assert controls.pending() == 1
        ok(call())
        assert controls.pending() == 0


@scenario()
def memory_is_mapped_in_a_capture_only_in_relaxed_mode() -> None:
    start()
    stream = new_stream()
    for capture_mode, thread_mode in ((RELAXED, GLOBAL), (GLOBAL, RELAXED)):
        ok(cu.cuStreamBeginCapture(stream, capture_mode))
        ok(cu.cuThreadExchangeStreamCaptureMode(thread_mode))
        ok(cu.cuMemsetD8Async(map_handle(ok(create())), 1, 1, stream))
        ok(cu.cuThreadExchangeStreamCaptureMode(GLOBAL))
        ok(cu.cuStreamEndCapture(stream))
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    ok(cu.cuMemAddressReserve(2 * MIB, 0, 0, 0))
    assert code(create()) == 900


@scenario()
def using_a_destroyed_stream_is_fatal() -> None:
    controls = start()
    stream = new_stream()
    ok(cu.cuStreamDestroy(stream))
    assert code(cu.cuStreamQuery(stream)) == code(cu.cuMemAlloc(1)) == 700
    assert controls.violations() == ["cuStreamQuery: use of a destroyed stream (700)"]


@scenario(devices=2)
def another_gpus_memory_needs_access() -> None:
    # The memory, what GPU 1 was given, what it does, and whether that works
    cases = [
        ("plain", "nothing", "copy", True),
        ("plain", "nothing", "write", False),
        ("plain", "peer_access", "write", True),
        ("mapped", "peer_access", "copy", False),
        ("mapped", "peer_access", "write", False),
        ("mapped", "set_access", "copy", True),
        ("mapped", "set_access", "write", True),
        ("mapped", "nothing", "peer_copy", True),
    ]
    for *case, works in cases:
        assert child("reach_across", *case) == (0 if works else 70), case


def reach_across(memory: str, given: str, action: str) -> None:
    start()
    first = enter(0)
    theirs = allocate() if memory == "plain" else map_handle(ok(create()))
    second = enter(1)
    ours = allocate()
    if given == "peer_access":
        assert [code(cu.cuCtxEnablePeerAccess(first, 0)) for _ in range(2)] == [0, 704]
    elif given == "set_access":
        ok(set_access(theirs, 1))
    ok(cu.cuMemsetD8(ours, 5, 1))
    actions = {
        "copy": lambda: cu.cuMemcpyAsync(theirs, ours, 1, 0),
        "peer_copy": lambda: cu.cuMemcpyPeerAsync(theirs, first, ours, second, 1, 0),
        "write": lambda: cu.cuMemsetD8(theirs, 5, 1),
    }
    ok(actions[action]())
    if code(cu.cuCtxSynchronize()) == 700:
        sys.exit(70)
    assert read(theirs) == 5


@scenario(devices=2, disable="peer")
def gpus_with_no_peer_access() -> None:
    start()
    first, address = enter(0), map_handle(ok(create()))
    enter(1)
    assert ok(cu.cuDeviceCanAccessPeer(1, 0)) == 0
    assert (code(cu.cuCtxEnablePeerAccess(first, 0)), code(set_access(address, 1))) == (217, 101)


@scenario(memory=8 * MIB)
def processes_share_a_gpus_memory() -> None:
    os.environ["STANDIN_LEDGER"] = os.environ["STANDIN_FAULT_FILE"] + ".ledger"
    start()
    ok(cu.cuMemAllocHost(MIB))
    handle = ok(create(4 * MIB))
    fd = int(ok(cu.cuMemExportToShareableHandle(handle, POSIX_FD, 0)))
    ok(cu.cuMemRelease(handle))
    assert child("take_the_rest", "4", fds=(fd,)) == 0
    assert child("take_the_rest", "8", ledger=None) == 0
    assert ok(cu.cuMemGetInfo())[0] == 4 * MIB
    os.close(fd)
    assert ok(cu.cuMemGetInfo())[0] == 8 * MIB


def take_the_rest(mebibytes: str) -> None:
    start()
    allocate(int(mebibytes) * MIB)
    assert (ok(cu.cuMemGetInfo())[0], code(cu.cuMemAlloc(1))) == (0, 2)


@scenario()
def the_host_cannot_dereference_device_memory() -> None:
    assert child("dereference") == -signal.SIGSEGV


def dereference() -> None:
    start()
    ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: leave no core file
    ctypes.string_at(allocate(), 1)


@scenario(devices=2)
def vmm_is_shared() -> None:
    ok(cu.cuInit(0))
    assert code(create(MIB)) == 1
    handle = ok(create())
    fd = int(ok(cu.cuMemExportToShareableHandle(handle, POSIX_FD, 0)))
    ok(cu.cuMemRelease(handle))
    assert child("vmm_importer", str(fd), fds=(fd,)) == 0
    start()
    address = map_handle(ok(cu.cuMemImportFromShareableHandle(fd, POSIX_FD)), access=1)
    os.close(fd)
    assert read(address) == 9
    ok(cu.cuMemsetD8(address, 0, 1))
    assert code(cu.cuCtxSynchronize()) == 700


def vmm_importer(fd: str) -> None:
    controls = start()
    address = map_handle(ok(cu.cuMemImportFromShareableHandle(int(fd), POSIX_FD)))
    ok(cu.cuMemsetD8(address, 9, 1))
    ok(cu.cuCtxSynchronize())
    assert code(cu.cuMemAddressFree(address, 2 * MIB)) == 1
    ok(cu.cuMemUnmap(address, 2 * MIB))
    ok(cu.cuMemAddressFree(address, 2 * MIB))
    assert not any(controls.live_objects().values())


@scenario()
def legacy_ipc_is_shared() -> None:
    start()
    address = allocate()
    assert code(cu.cuIpcGetMemHandle(address + 512)) == 1
    handle = ok(cu.cuIpcGetMemHandle(address))
    assert code(cu.cuIpcOpenMemHandle(handle, 1)) == 201
    assert child("ipc_importer", ctypes.string_at(handle.getPtr(), 64).hex()) == 0
    assert read(address) == 9


def ipc_importer(text: str) -> None:
    controls = start()
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), bytes.fromhex(text), 64)
    (address,) = {int(ok(cu.cuIpcOpenMemHandle(handle, 1))) for _ in range(2)}
    ok(cu.cuIpcCloseMemHandle(address))
    ok(cu.cuMemsetD8(address, 9, 1))
    ok(cu.cuCtxSynchronize())
    assert controls.violations() == []
    assert [code(cu.cuIpcCloseMemHandle(address)) for _ in range(2)] == [0, 1]


@scenario()
def graphs_replay_forked_work() -> None:
    controls = start()
    address, origin, side = allocate(), new_stream(), new_stream()
    event, outside = ok(cu.cuEventCreate(2)), ok(cu.cuEventCreate(2))
    ok(cu.cuMemsetD8Async(address + 1, 8, 1, side))
    ok(cu.cuEventRecord(outside, side))
    ok(cu.cuStreamBeginCapture(origin, GLOBAL))
    ok(cu.cuStreamWaitEvent(origin, outside, 1))
    ok(cu.cuEventRecord(event, origin))
    ok(cu.cuStreamWaitEvent(side, event, 0))
    assert len({int(ok(cu.cuStreamGetCaptureInfo(s))[1]) for s in (origin, side)}) == 1
    ok(cu.cuMemsetD8Async(address, 7, 1, side))
    ok(cu.cuEventRecord(event, side))
    ok(cu.cuStreamWaitEvent(origin, event, 0))
    graph = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(origin)), 0))
    assert controls.pending() == 1
    for _ in range(2):
        ok(cu.cuMemsetD8Async(address, 0, 1, origin))
        ok(cu.cuGraphLaunch(graph, origin))
        ok(cu.cuStreamSynchronize(origin))
        assert (read(address), read(address + 1)) == (7, 8)
    assert controls.violations() == []


@scenario()
def capture_rules() -> None:
    start()
    address, stream, side = allocate(), new_stream(blocking=True), new_stream()
    inside, outside = ok(cu.cuEventCreate(2)), ok(cu.cuEventCreate(2))
    ok(cu.cuEventRecord(outside, stream))

    def query_elsewhere(mode: Any) -> Any:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cu.cuThreadExchangeStreamCaptureMode, mode)
            return pool.submit(cu.cuEventQuery, outside).result()

    def fork() -> Any:
        ok(cu.cuStreamWaitEvent(side, inside, 0))
        return cu.cuMemsetD8Async(address, 0, 1, side)

    cases: list[tuple[Any, Callable[[], Any], int, int]] = [
        (GLOBAL, lambda: cu.cuMemAlloc(1), 900, 901),
        (RELAXED, lambda: cu.cuMemAlloc(1), 0, 0),
        (GLOBAL, lambda: query_elsewhere(GLOBAL), 900, 901),
        (GLOBAL, lambda: query_elsewhere(RELAXED), 0, 0),
        (THREAD_LOCAL, lambda: query_elsewhere(GLOBAL), 0, 0),
        (RELAXED, cu.cuCtxSynchronize, 900, 901),
        (RELAXED, lambda: cu.cuStreamQuery(stream), 900, 901),
        (RELAXED, lambda: cu.cuEventQuery(inside), 907, 901),
        (RELAXED, lambda: cu.cuStreamWaitEvent(stream, outside, 0), 905, 901),
        (RELAXED, lambda: cu.cuMemsetD8(address, 0, 1), 906, 901),
        (RELAXED, lambda: cu.cuStreamIsCapturing(0), 906, 0),
        (RELAXED, fork, 0, 904),
    ]
    for index, (mode, action, *expected) in enumerate(cases):
        ok(cu.cuStreamBeginCapture(stream, mode))
        ok(cu.cuEventRecord(inside, stream))
        assert [code(action()), code(cu.cuStreamEndCapture(stream))] == expected, index


class SpanBatch(ctypes.Structure):
    _fields_ = (
        ("begin", ctypes.c_uint64 * 200),
        ("end", ctypes.c_uint64 * 200),
        ("tiles_through", ctypes.c_uint32 * 200),
        ("count", ctypes.c_uint32),
        ("word", ctypes.c_uint32),
    )


@scenario()
def kernels_run_and_fault() -> None:
    start()
    size = 256 * MIB
    address, module = allocate(size), ok(cu.cuModuleLoadData(b"any image\0"))
    result = ctypes.c_uint64.from_address(int(ok(cu.cuMemAllocHost(8))))
    result.value = 2**64 - 1
    batch, pointer = SpanBatch(count=1, word=0xFFFFFFFF), ctypes.c_void_p(ctypes.addressof(result))
    batch.begin[0], batch.end[0], batch.tiles_through[0] = address, address + size, size // 16384
    parameters = (ctypes.c_void_p * 2)(ctypes.addressof(batch), ctypes.addressof(pointer))

    def launch(name: bytes) -> None:
        function = ok(cu.cuModuleGetFunction(module, name))
        ok(
            cu.cuLaunchKernel(
                function, 1000, 1, 1, 256, 1, 1, 0, 0, ctypes.addressof(parameters), 0
            )
        )

    launch(b"fill_spans")
    ok(cu.cuMemsetD8(address + size - 3, 0, 1))
    launch(b"check_spans")
    batch.end[0] += 16
    ok(cu.cuCtxSynchronize())
    assert (result.value, read(address + size - 3)) == (address + size - 3, 0xFF)
    launch(b"fill_spans")
    assert code(cu.cuCtxSynchronize()) == 700


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
