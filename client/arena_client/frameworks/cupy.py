"""The CuPy hook.

CuPy's own function allocators are told no stream and take a null pointer for success, so this is
a plain callable. Each allocation is owned by a storage, which frees it when CuPy lets go.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from arena_client.frameworks.captures import after_capture, before_capture
from arena_client.memory.handles import handle_of
from arena_client.runtime.lease import LeaseRuntime
from arena_core._native import FRAMEWORK, MAX_BLOCK_BYTES
from arena_core.devices.cuda import peers
from arena_core.devices.cuda.driver import Driver
from arena_core.errors import ArenaError, OutOfMemoryError

_log = logging.getLogger("arena")


class _Allocator:
    """``find(gpu)`` returns that GPU's arena, or raises ArenaError to leave it to CuPy's pool."""

    def __init__(self, cupy: Any, find: Callable[[int], LeaseRuntime]) -> None:
        self._cuda = cupy.cuda
        self._find = find
        self._runtimes: dict[int, LeaseRuntime | None] = {}
        self.previous = cupy.cuda.get_allocator()

    def runtime_for(self, gpu: int) -> LeaseRuntime | None:
        runtime = self._runtimes.get(gpu)
        if gpu not in self._runtimes or (runtime and not runtime.heap.usable):
            if served := [other for other, its in self._runtimes.items() if its and other != gpu]:
                peers.require_peers(Driver(), gpu, served)
            try:
                runtime = self._find(gpu)
                runtime.require_open()
                runtime.device.adopt_thread()
                if _clear_fft_plans not in runtime.resources.on_close:
                    runtime.resources.on_close.append(_clear_fft_plans)
            except ArenaError as reason:
                _log.warning("CuPy uses its previous allocator on cuda:%d: %s", gpu, reason)
                runtime = None
            self._runtimes[gpu] = runtime
        return runtime

    def __call__(self, size: int) -> Any:
        cuda = self._cuda
        gpu = cuda.device.get_device_id()
        runtime = self.runtime_for(gpu)
        if not runtime:
            return self.previous(size)
        if not size:
            return cuda.MemoryPointer(cuda.UnownedMemory(0, 0, None, gpu), 0)
        if size > MAX_BLOCK_BYTES:
            reserved, quota = runtime.stats().reserved_bytes, runtime.session.terms.quota
            raise cuda.memory.OutOfMemoryError(size, reserved, quota)
        stream = runtime.access.streams.note(cuda.get_current_stream(gpu), allocating=True)
        try:
            block = runtime.place(size, None, None, stream, FRAMEWORK)
        except OutOfMemoryError as refusal:
            raise cuda.memory.OutOfMemoryError(size, refusal.used, refusal.limit) from refusal
        return cuda.MemoryPointer(cuda.UnownedMemory(handle_of(block).address, size, block, gpu), 0)


def _clear_fft_plans() -> None:
    """Cached plans hold work areas, which would keep a closed arena's segments charged."""
    if fft := sys.modules.get("cupy.fft"):
        with contextlib.suppress(Exception):  # the device may have failed, and close() must go on
            fft.config.get_plan_cache().clear()


def install(find: Callable[[int], LeaseRuntime]) -> contextlib.ExitStack:
    """Serve every thread, until the result is closed."""
    import cupy

    allocator, undo = _Allocator(cupy, find), contextlib.ExitStack()
    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        undo.callback(_announce_captures(cupy, kind, allocator))
    cupy.cuda.set_allocator(allocator)
    undo.callback(cupy.cuda.set_allocator, allocator.previous)
    return undo


def _announce_captures(cupy: Any, kind: Any, allocator: _Allocator) -> Callable[[], None]:
    """Wrap a stream class's capture methods, which notify no allocator. The result unwraps them."""
    begin, end = kind.begin_capture, kind.end_capture
    capturing: dict[int, Callable[[], None]] = {}  # by stream, what to call at the end

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **keywords: Any) -> Any:
        runtime = allocator.runtime_for(cupy.cuda.device.get_device_id())
        if not runtime or stream.ptr in capturing:
            return begin(stream, *args, **keywords)
        handle = runtime.access.streams.note(stream)
        before_capture(runtime, handle, runtime.heap.captures.create())
        capturing[stream.ptr] = functools.partial(after_capture, runtime, handle)
        try:
            return begin(stream, *args, **keywords)
        except BaseException:
            capturing.pop(stream.ptr)()
            raise

    @functools.wraps(end)
    def end_capture(stream: Any) -> Any:
        try:
            return end(stream)
        finally:
            if finish := capturing.pop(stream.ptr, None):
                finish()

    def unwrap() -> None:
        kind.begin_capture, kind.end_capture = begin, end
        while capturing:  # the arena asks the driver about captures that are still open
            capturing.popitem()[1]()

    kind.begin_capture, kind.end_capture = begin_capture, end_capture
    return unwrap


@contextlib.contextmanager
def use(runtime: LeaseRuntime) -> Iterator[None]:
    def find(gpu: int) -> LeaseRuntime:
        if gpu != runtime.device.ordinal:
            raise ArenaError(f"the arena is on {runtime.device.name}")
        return runtime

    with install(find):
        yield
