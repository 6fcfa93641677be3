"""What a training program's own kernels would do, on the host and on CUDA alike.

The rig goes behind the arena's back: it reads and writes by address, and tells the arena nothing.
"""

import contextlib
import ctypes
import os
import threading
import time

import numpy as np
import pytest

KIB, MIB = 1 << 10, 1 << 20
POISON = 0x7FF80000

on_host = pytest.mark.parametrize("backend", ["host"])
on_cuda = pytest.mark.parametrize("backend", ["cuda-fd", "cuda-ipc"])
in_lease_mode = pytest.mark.parametrize("mode", ["lease"])
in_rpc_mode = pytest.mark.parametrize("mode", ["rpc"])

_SLOW_SECONDS = 0.03
_LONGEST_STALL_SECONDS = 30
_libc = ctypes.CDLL(None)


def spread_streams():
    """Ask for the most hardware queues, since a stalled stream holds up its whole queue.

    The driver reads these when it starts.
    """
    for name in ("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"):
        os.environ.setdefault(name, "32")


def bits(value):
    return int(np.float32(value).view(np.uint32))


def warnings(caplog, about):
    return [
        each for each in caplog.records if each.levelname == "WARNING" and about in each.message
    ]


def overlap(one, other):
    """Whether two (address, nbytes) ranges share a byte."""
    return one[0] < other[0] + other[1] and other[0] < one[0] + one[1]


def span(storage):
    return storage.ptr, storage.nbytes


class RawView:
    """Holds a storage as a framework's array would, and reads it with no checks."""

    def __init__(self, rig, storage):
        self._rig = rig
        self._span = span(storage)
        self._capsule = storage.__dlpack__(stream=-1)

    def words(self):
        """Return the distinct 32-bit words, once all queued work is done."""
        self._rig.finish()
        return self._rig.peek(*self._span)


class Rig:
    def __init__(self, device):
        self.device = device

    def finish(self):
        self.device.synchronize(None)

    def view(self, storage):
        return RawView(self, storage)

    def peek(self, address, nbytes):
        """Return the distinct 32-bit words that are there now, waiting for no stream."""
        words = np.empty(nbytes // 4, np.uint32)
        self.device.read(words.ctypes.data, address, words.nbytes)
        return set(np.unique(words).tolist())

    def slow_write(self, stream, storage, value):
        self._pause(stream)
        self.write(stream, storage, value)

    @contextlib.contextmanager
    def stalled(self, stream):
        """Keep whatever is queued on the stream inside this block from starting until its end."""
        resume = self._stall(stream)
        watchdog = threading.Timer(_LONGEST_STALL_SECONDS, resume)
        watchdog.start()
        try:
            yield
            assert not watchdog.finished.is_set(), "something waited for the stalled stream"
        finally:
            watchdog.cancel()
            resume()


class HostRig(Rig):
    def write(self, stream, storage, value):
        """Queue a kernel that sets every float32 of a storage."""
        source = np.full(storage.nbytes // 4, value, np.float32).tobytes()
        stream.launch(ctypes.memmove, storage.ptr, source, len(source))

    def copy(self, stream, target, source):
        stream.launch(ctypes.memmove, target.ptr, source.ptr, source.nbytes)

    def _pause(self, stream):
        stream.launch(time.sleep, _SLOW_SECONDS)

    def _stall(self, stream):
        gate = threading.Event()
        stream.launch(gate.wait)
        return gate.set

    @contextlib.contextmanager
    def capturing(self, stream):
        """The host has no graphs, so there ``arena.capture()`` is the whole of a capture."""
        yield None


class Graph:
    def __init__(self, rig):
        self._rig = rig
        self.handle = None

    def replay(self, stream):
        with self._rig.device.context.bound() as driver:
            executable = driver("cuGraphInstantiate", self.handle, 0)
            driver("cuGraphLaunch", executable, stream.handle)
            driver("cuStreamSynchronize", stream.handle)
            driver("cuGraphExecDestroy", executable)


class CudaRig(Rig):
    _gates = []  # noqa: RUF012  # a host function may still be leaving one when its test ends

    def call(self, name, *arguments):
        with self.device.context.bound() as driver:
            return driver(name, *arguments)

    def write(self, stream, storage, value):
        self.call("cuMemsetD32Async", storage.ptr, bits(value), storage.nbytes // 4, stream.handle)

    def copy(self, stream, target, source):
        self.call("cuMemcpyDtoDAsync", target.ptr, source.ptr, source.nbytes, stream.handle)

    def follow(self, waiter, source):
        """Make one stream wait for another. In a capture, that is a fork or a join."""
        event = self.call("cuEventCreate", 2)
        self.call("cuEventRecord", event, source.handle)
        self.call("cuStreamWaitEvent", waiter.handle, event, 0)
        self.call("cuEventDestroy", event)

    def _launch_host_function(self, stream, function, argument):
        # A function from libc, because one in Python would need the GIL of a thread that waits.
        signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        with self.device.context.bound() as driver:
            launch = signature(driver.address_of("cuLaunchHostFunc"))
            driver.check("cuLaunchHostFunc", launch(stream.handle, function, argument))

    def _pause(self, stream):
        self._launch_host_function(stream, _libc.usleep, int(_SLOW_SECONDS * 1e6))

    def _stall(self, stream):
        gate = (ctypes.c_uint64 * 8)()
        self._gates.append(gate)
        _libc.sem_init(gate, 0, 0)
        self._launch_host_function(stream, _libc.sem_wait, gate)
        return lambda: _libc.sem_post(gate)

    @contextlib.contextmanager
    def capturing(self, stream):
        """Capture in the strictest mode, as PyTorch does. It fails if the capture was broken."""
        graph, modes = Graph(self), self.device.driver.api.CUstreamCaptureMode
        self.call("cuStreamBeginCapture", stream.handle, modes.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            yield graph
        finally:
            graph.handle = self.call("cuStreamEndCapture", stream.handle)


def rig_for(device):
    return (HostRig if device.ordinal is None else CudaRig)(device)
