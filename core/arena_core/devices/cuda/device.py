"""The CUDA device: streams, copies and heaps, over the segments of ``segments.py``."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from arena_core._native import Heap, HeapOptions, fill_words
from arena_core.devices.base import EVERY_STREAM, Stream, shortest_period
from arena_core.devices.cuda.driver import (
    CAPTURE_IMPLICIT,
    LEGACY_STREAM,
    NOT_READY,
    PER_THREAD_STREAM,
    Context,
    Driver,
)
from arena_core.devices.cuda.owners import current_streams, is_owner
from arena_core.devices.cuda.segments import CudaSegments
from arena_core.devices.host.pages import system_memory
from arena_core.errors import ArenaError, DeviceError
from arena_core.policy import Policy
from arena_core.sizes import MIB
from arena_kernels import CHECK_KERNEL, FILL_KERNEL, CompileError, compile_kernels

_log = logging.getLogger("arena")

_NOT_CAPTURING, _CAPTURING = 0, 1  # the third state is a capture that has been broken
_STAGING_BYTES = 4 * MIB
_RESULT_BYTES = 2 * MIB  # 8 bytes for each check that has not been read yet


class CudaStream(Stream):
    """A non-blocking stream. CuPy and PyTorch can adopt it as an external stream, by ``ptr``."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.handle = self.ptr = context.new_stream()
        weakref.finalize(self, _release, context, "cuStreamDestroy", self.handle).atexit = False

    def synchronize(self) -> None:
        self._context.call("cuStreamSynchronize", self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<CUDA stream {self.handle:#x}>"


def _release(context: Context, function: str, handle: int) -> None:
    with contextlib.suppress(ArenaError):
        context.call(function, handle)


@contextlib.contextmanager
def _event_on(driver: Driver, stream: int) -> Iterator[object]:
    """Record an event. It is made in the stream's own context, which may be another GPU's."""
    with contextlib.ExitStack() as cleanup:
        driver("cuCtxPushCurrent", driver("cuStreamGetCtx", stream))
        try:
            event = driver("cuEventCreate", driver.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            cleanup.callback(driver.api.cuEventDestroy, event)
            driver("cuEventRecord", event, stream)
        finally:
            driver.api.cuCtxPopCurrent()
        yield event


class CudaDevice(CudaSegments):
    host_addressable = False
    queues_work = needs_context = True

    def __init__(self, name: str) -> None:
        """Open the GPU with this ordinal or UUID. That makes no context yet."""
        driver = Driver()
        uuids = driver.uuids()
        known = {str(n): n for n in range(len(uuids))} | {u: n for n, u in enumerate(uuids)}
        if name not in known:
            raise DeviceError(f"GPU {name} is not among the {len(uuids)} that this process can see")
        super().__init__(driver, known[name])
        self.name = f"cuda:{self.ordinal}"
        self.uuid = uuids[self.ordinal]
        self.model = driver("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.uses_host_memory = bool(self.attribute("INTEGRATED"))
        self._own_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

    def memory(self) -> tuple[int, int]:
        if self.uses_host_memory:  # the driver's figure leaves out memory that Linux can reclaim
            return system_memory()
        total = int(self.driver("cuDeviceTotalMem", self._device))
        if not self.context.retained:
            return total, total
        return int(self.context.call("cuMemGetInfo")[0]), total

    def verify(self) -> None:
        if self.context.retained:
            self.idle(self._transfers)

    def adopt_thread(self) -> None:
        if not int(self.driver("cuCtxGetCurrent")):
            self.driver("cuCtxSetCurrent", self.context.handle)

    def new_stream(self) -> Stream:
        stream = CudaStream(self.context)
        self._own_streams[stream.handle] = stream
        return stream

    def handle_of(self, stream: Any, *, allocating: bool = False) -> int:
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        elif isinstance(stream, self.driver.api.CUstream):
            handle = int(stream)
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if type(handle) is not int or not 0 <= handle < 1 << 64:
            raise TypeError(f"{stream!r} is not a CUDA stream or a stream's handle")
        if handle == PER_THREAD_STREAM and allocating:
            raise ValueError(
                "cannot allocate on the per-thread default stream, because a free on another "
                "thread could not name it; create a stream"
            )
        # The legacy stream waits for every per-thread one, so it can stand in for them.
        return LEGACY_STREAM if handle in (0, PER_THREAD_STREAM) else handle

    def owner_of(self, stream: object, handle: int) -> object:
        if own := self._own_streams.get(handle):
            return own
        if is_owner(stream) and not isinstance(stream, self.driver.api.CUstream):
            return stream
        if handle == LEGACY_STREAM:
            return self
        named = (each for each in current_streams(self.ordinal) if self.handle_of(each) == handle)
        return next(filter(is_owner, named), None)

    def stand_in_for(self, handle: int) -> int:
        flags = int(self.context.call("cuStreamGetFlags", handle))
        non_blocking = flags & int(self.driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return EVERY_STREAM if non_blocking else LEGACY_STREAM

    def synchronize(self, streams: Iterable[int] | None, *, check: bool = True) -> None:
        try:
            with self.context.bound() as driver:
                for stream in {EVERY_STREAM} if streams is None else set(streams):
                    if stream == EVERY_STREAM:
                        driver("cuCtxSynchronize")
                    else:
                        driver("cuStreamSynchronize", stream)
        except DeviceError:
            if check:
                raise

    def idle(self, stream: int) -> bool:
        if stream == EVERY_STREAM:  # the driver has no query for a whole context
            self.synchronize(None)
            return True
        with self.context.bound() as driver:
            status = int(driver.api.cuStreamQuery(stream)[0])
        if status != NOT_READY:
            driver.check("cuStreamQuery", status)
        return not status

    def capturing(self, stream: int) -> bool:
        return self._capture_of(stream) != 0

    def _capture_of(self, stream: int) -> int | None:
        """Return the number of a stream's capture: 0 for none, None if the stream is unusable."""
        if stream == EVERY_STREAM:
            return 0
        with self.context.bound() as driver:
            status, state, number, *_ = driver.api.cuStreamGetCaptureInfo(stream)
        if int(status) == CAPTURE_IMPLICIT:  # the legacy stream, while a blocking one captures
            return None
        driver.check("cuStreamGetCaptureInfo", int(status))
        return {_NOT_CAPTURING: 0, _CAPTURING: int(number)}.get(int(state))

    def order(self, waiters: Iterable[int], after: Iterable[int]) -> None:
        waiters = set(waiters)
        for source in set(after):
            # An event cannot cross the edge of a capture: it would break it, or draw a stream in.
            others = waiters - {source}
            if not others or (capture := self._capture_of(source)) is None:
                continue
            others = {stream for stream in others if self._capture_of(stream) == capture}
            if not others:
                continue
            if EVERY_STREAM in (source, *others):  # it has no handle, so the host waits instead
                self.synchronize([source])
                continue
            with self.context.bound() as driver, _event_on(driver, source) as event:
                for waiter in others:
                    driver("cuStreamWaitEvent", waiter, event, 0)

    def read(self, host: int, address: int, nbytes: int) -> None:
        with self.context.bound() as driver:
            driver("cuMemcpyDtoHAsync", host, address, nbytes, self._transfers)
            driver("cuStreamSynchronize", self._transfers)

    def write(self, address: int, host: int, nbytes: int) -> None:
        with self.context.bound() as driver:
            driver("cuMemcpyHtoDAsync", address, host, nbytes, self._transfers)
            driver("cuStreamSynchronize", self._transfers)

    def fill(self, address: int, nbytes: int, pattern: bytes, stream: int) -> None:
        width = next(n for n in (4, 2, 1) if not (address % n or nbytes % n))
        pattern = shortest_period(pattern)
        if width % len(pattern) == 0:
            self._memset(address, pattern * (width // len(pattern)), nbytes // width, stream)
            return
        # No memset is this wide: write the pattern once, then double it.
        width = next(n for n in (4, 2, 1) if not (address % n or len(pattern) % n))
        for at in range(0, len(pattern), width):
            self._memset(address + at, pattern[at : at + width], 1, stream)
        done = len(pattern)
        while done < nbytes:
            self.copy(address + done, address, min(done, nbytes - done), stream)
            done *= 2

    def _memset(self, address: int, unit: bytes, count: int, stream: int) -> None:
        value = int.from_bytes(unit, "little")
        self.context.call(f"cuMemsetD{8 * len(unit)}Async", address, value, count, stream)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.context.call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    @functools.cached_property
    def _kernels(self) -> tuple[int, int]:
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        image = compile_kernels(10 * major + minor)
        with self.context.bound() as driver:
            module = driver("cuModuleLoadData", image)
            fill = int(driver("cuModuleGetFunction", module, FILL_KERNEL))
            return fill, int(driver("cuModuleGetFunction", module, CHECK_KERNEL))

    def _pinned(self, nbytes: int, cleanup: contextlib.ExitStack) -> tuple[int, int]:
        # With unified addressing, kernels reach pinned memory at the host's own address.
        flags = self.driver.api.CU_MEMHOSTALLOC_DEVICEMAP
        address = int(self.context.call("cuMemHostAlloc", nbytes, flags))
        cleanup.callback(_release, self.context, "cuMemFreeHost", address)
        return address, address + nbytes

    def new_heap(self, options: HeapOptions, policy: Policy) -> tuple[Heap, Callable[[], None]]:
        kernels = staging = results = (0, 0)
        with contextlib.ExitStack() as cleanup:
            try:
                kernels = self._kernels if policy.word else kernels
            except (CompileError, DeviceError) as error:
                if policy.debug:
                    raise DeviceError(f"debug mode needs its check kernel: {error}") from error
                _log.warning("poison will be filled one span at a time, with no kernel: %s", error)
                staging = self._pinned(_STAGING_BYTES, cleanup)
                fill_words(*staging, policy.word)
            if policy.debug:
                results = self._pinned(_RESULT_BYTES, cleanup)
            resolve, context = self.driver.address_of, self.context.handle
            heap = Heap.on_cuda(options, policy.word, resolve, context, *kernels, staging, results)
            return heap, cleanup.pop_all().close

    def raise_deferred(self, heap: Heap) -> None:
        self.driver.check("an earlier fill, check or event", heap.take_device_error())
