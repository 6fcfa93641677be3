"""The PyTorch hook. Its entry points are native: core/native/hooks/torch.cpp.

PyTorch accepts a new allocator only before it starts CUDA, and never gives the old one back. So
the hook is installed once, and all that changes afterwards is which arena serves each GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from arena_client.hooks import torch_limits
from arena_client.hooks.growth import engine_of, make_room
from arena_client.hooks.torch_graphs import GraphPools
from arena_client.hooks.torch_stats import Statistics
from arena_core import _native
from arena_core.errors import ArenaError

if TYPE_CHECKING:
    from arena_client.arena import Arena

_SETTERS = {
    "set_record_stream_fn": "arena_torch_record_stream",
    "set_reset_fn": "arena_torch_empty_cache",
    "set_begin_allocate_to_pool": "arena_torch_begin_pool",
    "set_end_allocate_to_pool_fn": "arena_torch_end_pool",
    "set_release_pool": "arena_torch_release_pool",
}

# In libc10. Releases that only inherit the constructor have their base's, which does the same.
_ERROR_TYPE = "_ZTIN3c1016OutOfMemoryErrorE"
_ERROR_CONSTRUCTORS = [
    f"_ZN3c10{name}C1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
    for name in ("16OutOfMemoryError", "5Error")
]


class Delegate:
    """Answers the native entry points. Arenas are found by ``find(gpu)``, or given to ``serve``."""

    def __init__(self, torch: Any) -> None:
        self.find: Callable[[int], Arena] | None = None
        self.arenas: dict[int, Arena] = {}
        self.statistics = Statistics(self.arenas)
        self._torch = torch
        self._pools = GraphPools()
        self._finding = threading.RLock()

    def serve(self, arena: Arena) -> None:
        gpu = arena._device.ordinal
        assert gpu is not None

        def grow(size: int, stream: int) -> None:
            with self.statistics.counting_refusals(gpu):
                make_room(arena, size, stream)

        _native.serve_torch(gpu, arena, grow)
        self.arenas[gpu] = arena

    def find_arena(self, gpu: int) -> Arena:
        with self._finding:
            arena = self.arenas.get(gpu)
            if arena and arena._engine.usable:
                return arena
            if self.find:
                arena = self.find(gpu)
                arena._require_open()
                self.serve(arena)
                return arena
            why = f"its arena can no longer be used ({_why(arena)})" if arena else "it has no arena"
            raise ArenaError(
                f"PyTorch cannot allocate on cuda:{gpu}, because {why}, and its own allocator "
                "cannot be put back; enter use('torch') on an open arena for that GPU"
            )

    def empty_cache(self) -> None:
        self._pools.release_finished()
        for arena in list(self.arenas.values()):
            if arena._engine.usable:
                with contextlib.suppress(ArenaError):  # no broker to give it to
                    engine_of(arena).trim(spare_reserved=True)

    def begin_pool(self, gpu: int, *pool: int) -> None:
        arena = self.find_arena(gpu)
        stream = self._current_stream(arena)
        self._pools.begin(arena, (gpu, *pool), stream, self.statistics.peak_before_reset(arena))

    def end_pool(self, gpu: int, *pool: int) -> None:
        self._pools.end((gpu, *pool))

    def release_pool(self, gpu: int, *pool: int) -> None:
        if arena := self.arenas.get(gpu):
            self._pools.release((gpu, *pool), self._current_stream(arena))

    def _current_stream(self, arena: Arena) -> int:
        return arena._device.handle_of(self._torch.cuda.current_stream(arena._device.ordinal))


def _why(arena: Arena) -> str:
    return str(arena._gone() or "it is closed")


@functools.cache
def install() -> Delegate:
    """Replace PyTorch's CUDA allocator for the rest of the process.

    Raises:
        ArenaError: That cannot be done. The message says why.
    """
    try:
        import torch
    except ImportError as error:
        raise ArenaError(f"PyTorch cannot be imported: {error}") from error
    if not torch.backends.cuda.is_built() or torch.version.hip:
        raise ArenaError(
            f"PyTorch {torch.__version__} was built without CUDA, and only its CUDA allocator can "
            "be replaced; storage.torch() makes a CPU tensor in a host arena"
        )
    too_late = "PyTorch has started CUDA already; its allocator can be replaced only before that"
    if torch.cuda.is_initialized():
        raise ArenaError(too_late)

    memory, path = torch.cuda.memory, _native.__file__
    allocator = memory.CUDAPluggableAllocator(path, "arena_torch_alloc", "arena_torch_free")
    library = ctypes.CDLL(path)
    for setter, symbol in _SETTERS.items():
        getattr(allocator.allocator(), setter)(_address(library, symbol))
    try:
        memory.change_current_allocator(allocator)
    except RuntimeError as error:
        raise ArenaError(f"{too_late}, and only once ({error})") from error

    delegate = Delegate(torch)
    _native.set_torch_delegate(delegate, *_out_of_memory_error(torch))
    delegate.statistics.install(torch)
    torch_limits.install(torch)
    return delegate


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(getattr(library, symbol, 0), ctypes.c_void_p).value or 0


def _out_of_memory_error(torch: Any) -> tuple[int, int]:
    """Return the addresses of c10::OutOfMemoryError's constructor and type, or zeros."""
    bundled = Path(torch.__file__).parent / "lib" / "libc10.so"
    with contextlib.suppress(OSError):
        c10 = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
        for name in _ERROR_CONSTRUCTORS:
            if all(found := (_address(c10, name), _address(c10, _ERROR_TYPE))):
                return found
    torch_limits.warn("running out of memory raises RuntimeError, not torch.OutOfMemoryError")
    return 0, 0


@contextlib.contextmanager
def use(arena: Arena) -> Iterator[None]:
    """Serve every thread. The arena goes on serving afterwards, unless another one did before."""
    delegate = install()
    assert arena._device.ordinal is not None
    outer = delegate.arenas.get(arena._device.ordinal)
    delegate.serve(arena)
    try:
        yield
    finally:
        if outer and outer._engine.usable:
            delegate.serve(outer)
