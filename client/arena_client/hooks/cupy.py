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
from typing import TYPE_CHECKING, Any

from arena_client.hooks.growth import after_capture, before_capture, engine_of
from arena_core._native import FRAMEWORK, MAX_BLOCK_BYTES
from arena_core.errors import ArenaError, OutOfMemoryError

if TYPE_CHECKING:
    from arena_client.arena import Arena

_log = logging.getLogger("arena")


class _Allocator:
    """``find(gpu)`` returns that GPU's arena, or raises ArenaError to leave it to CuPy's pool."""

    def __init__(self, cupy: Any, find: Callable[[int], Arena]) -> None:
        self._cuda = cupy.cuda
        self._find = find
        self._arenas: dict[int, Arena | None] = {}
        self.previous = cupy.cuda.get_allocator()

    def arena_for(self, gpu: int) -> Arena | None:
        arena = self._arenas.get(gpu)
        if gpu not in self._arenas or (arena and not arena._engine.usable):
            try:
                arena = self._find(gpu)
                arena._require_open()
                if _clear_fft_plans not in arena._tenancy.on_close:
                    arena._tenancy.on_close.append(_clear_fft_plans)
            except ArenaError as reason:
                _log.warning("CuPy uses its previous allocator on cuda:%d: %s", gpu, reason)
                arena = None
            self._arenas[gpu] = arena
        return arena

    def current_arena(self) -> Arena | None:
        return self.arena_for(self._cuda.device.get_device_id())

    def __call__(self, size: int) -> Any:
        cuda = self._cuda
        gpu = cuda.device.get_device_id()
        arena = self.arena_for(gpu)
        if not arena:
            return self.previous(size)
        if not size:
            return cuda.MemoryPointer(cuda.UnownedMemory(0, 0, None, gpu), 0)
        if size > MAX_BLOCK_BYTES:
            raise cuda.memory.OutOfMemoryError(size, arena.stats().reserved_bytes, arena.quota)
        stream = arena._streams.note(cuda.get_current_stream(gpu), allocating=True)
        try:
            block = arena._place(size, None, None, stream, FRAMEWORK)
        except OutOfMemoryError as refusal:
            raise cuda.memory.OutOfMemoryError(size, refusal.used, refusal.limit) from refusal
        return cuda.MemoryPointer(cuda.UnownedMemory(block._address, size, block, gpu), 0)


def _clear_fft_plans() -> None:
    """Cached plans hold work areas, which would keep a closed arena's segments charged."""
    if fft := sys.modules.get("cupy.fft"):
        with contextlib.suppress(Exception):  # the device may have failed, and close() must go on
            fft.config.get_plan_cache().clear()


def install(find: Callable[[int], Arena]) -> Callable[[], None]:
    """Serve every thread, and return what undoes that."""
    try:
        import cupy
    except ImportError as error:
        raise ArenaError(f"the cupy hook needs CuPy, which cannot be imported: {error}") from error

    allocator = _Allocator(cupy, find)
    undo = contextlib.ExitStack()
    for kind in (cupy.cuda.Stream, cupy.cuda.ExternalStream):
        undo.callback(_announce_captures(kind, allocator))
    cupy.cuda.set_allocator(allocator)
    undo.callback(cupy.cuda.set_allocator, allocator.previous)
    return undo.close


def _announce_captures(kind: Any, allocator: _Allocator) -> Callable[[], None]:
    """Wrap a stream class's capture methods, which tell no allocator, and return the undoing."""
    begin, end = kind.begin_capture, kind.end_capture
    capturing: dict[int, Callable[[], None]] = {}  # by stream, what to call at the end

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **keywords: Any) -> Any:
        arena = allocator.current_arena()
        if not arena or stream.ptr in capturing:
            return begin(stream, *args, **keywords)
        handle = arena._streams.note(stream)
        before_capture(arena, handle, engine_of(arena).heap.new_capture())
        capturing[stream.ptr] = functools.partial(after_capture, arena, handle)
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
        while capturing:  # the arena can still detect the rest of these
            capturing.popitem()[1]()

    kind.begin_capture, kind.end_capture = begin_capture, end_capture
    return unwrap


@contextlib.contextmanager
def use(arena: Arena) -> Iterator[None]:
    def find(gpu: int) -> Arena:
        if gpu != arena._device.ordinal:
            raise ArenaError(f"the arena is on {arena.device}")
        return arena

    uninstall = install(find)
    try:
        yield
    finally:
        uninstall()
