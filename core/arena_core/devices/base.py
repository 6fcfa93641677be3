"""What an arena and a broker need from a device.

Streams are named by integer handles here. No method takes any of an arena's locks.
"""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from arena_core._native import Heap, HeapOptions
from arena_core.errors import ArenaError
from arena_core.policy import Policy

# Stands for a CUDA stream whose handle may be destroyed. Waiting for it waits for the device.
EVERY_STREAM = 3


@dataclass(frozen=True)
class Segment:
    """One physical allocation, and the one way in which this process can reach it.

    With neither ``fd`` nor ``ipc_handle`` it is private: host pages that the process maps for
    itself, and that the broker only counts.
    """

    id: int
    size: int
    fd: int | None = None
    ipc_handle: bytes = b""
    origin: int = 0  # in the process that made it: the driver's handle, or an IPC base address

    @property
    def private(self) -> bool:
        return self.fd is None and not self.ipc_handle


class Stream(ABC):
    """A queue of work that runs in order, beside the caller."""

    handle: int

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work queued so far, and raise if any of it failed."""

    def launch(self, work: Callable[..., object], /, *args: object) -> None:
        """Queue ``work(*args)``. Only a host stream runs Python."""
        raise TypeError("launch() is for host streams; give a CUDA stream to a kernel launch")


class SyncHooks:
    """Callables that run before each host access to a device's memory."""

    def __init__(self) -> None:
        self._hooks: dict[object, Callable[[], object]] = {}

    def register(self, hook: Callable[[], object]) -> Callable[[], None]:
        if not callable(hook):
            raise TypeError(f"a sync hook must be callable, not {type(hook).__name__}")
        key = object()
        self._hooks[key] = hook

        def unregister() -> None:
            self._hooks.pop(key, None)

        return unregister

    def run(self) -> None:
        for hook in self._hooks.copy().values():
            try:
                hook()
            except Exception as error:
                raise ArenaError(f"a host-access sync hook failed: {error!r}") from error


class Device(ABC):
    name: str  # host, or cuda:N
    uuid: str
    model: str
    ordinal: int | None  # CUDA's number for it
    granularity: int  # every segment is a multiple of this
    uses_host_memory: bool  # as an integrated GPU does
    host_addressable: bool  # the CPU can follow its pointers, and it has private pages
    queues_work: bool  # fills and copies go on streams, which may be captured into graphs
    needs_context: bool  # each process that uses it takes some of its memory for that

    def __init__(self) -> None:
        self.hooks = SyncHooks()

    # Making segments: the broker's side.

    @abstractmethod
    def handle_kinds(self) -> list[str]:
        """Return those of ``fd`` and ``ipc`` that the device claims to support, best first."""

    @abstractmethod
    def create(self, segment_id: int, size: int, kind: str, *, zero: bool, draft: bool) -> Segment:
        """Allocate memory that other processes can open. A ``draft`` can be frozen later."""

    def freeze(self, segment: Segment) -> None:  # noqa: B027
        """Forbid new writable mappings, where the device can."""

    @abstractmethod
    def destroy(self, segment: Segment, *, revoke: bool) -> None:
        """Release a segment. With ``revoke``, also free it under processes that still map it."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Return the free and the total bytes."""

    def verify(self) -> None:  # noqa: B027
        """Raise DeviceError if the device has failed."""

    # Mapping them.

    @abstractmethod
    def reserve(self, size: int) -> int:
        """Reserve addresses with no memory behind them."""

    @abstractmethod
    def unreserve(self, address: int, size: int) -> None: ...

    @abstractmethod
    def map(self, address: int, segment: Segment, *, writable: bool = True) -> None:
        """Put a descriptor or private segment at a reserved address."""

    @abstractmethod
    def unmap(self, address: int, size: int) -> None:
        """Undo ``map``. No stream may be using the memory."""

    def remap(self, address: int, segment: Segment) -> None:
        """Put a segment, read-only, in the place of one of the same size. No stream may be using
        the memory. If this raises, the old segment is still mapped."""
        self.map(address, segment, writable=False)

    def open_ipc(self, segment: Segment) -> int:
        raise ArenaError(f"{self.name} has no IPC handles")

    def close_ipc(self, address: int) -> None:
        raise ArenaError(f"{self.name} has no IPC handles")

    def adopt_thread(self) -> None:  # noqa: B027
        """Give the calling thread this device's context if it has none, as ``cudaMalloc`` does."""

    # Streams.

    @abstractmethod
    def new_stream(self) -> Stream: ...

    @abstractmethod
    def handle_of(self, stream: object, *, allocating: bool = False) -> int:
        """Return the handle of an arena's or a framework's stream."""

    def owner_of(self, stream: object, handle: int) -> object:
        """Return an object that keeps the stream from being destroyed, or None."""
        return stream

    def stand_in_for(self, handle: int) -> int:
        """Return a lasting stream that follows this one, which may be destroyed later."""
        return EVERY_STREAM

    @abstractmethod
    def synchronize(self, streams: Iterable[int] | None, *, check: bool = True) -> None:
        """Wait for these streams, or for all. With ``check``, raise if their work failed."""

    @abstractmethod
    def idle(self, stream: int) -> bool: ...

    def capturing(self, stream: int) -> bool:
        return False

    def order(self, waiters: Iterable[int], after: Iterable[int]) -> None:  # noqa: B027
        """Make later work on CUDA streams follow what is queued on others now."""

    # Data.

    @abstractmethod
    def read(self, host: int, address: int, nbytes: int) -> None:
        """Copy to host memory, and return when it has arrived."""

    def read_bytes(self, address: int, nbytes: int) -> bytes:
        buffer = ctypes.create_string_buffer(nbytes)
        self.read(ctypes.addressof(buffer), address, nbytes)
        return buffer.raw

    @abstractmethod
    def write(self, address: int, host: int, nbytes: int) -> None:
        """Copy from host memory, and return when it has arrived."""

    @abstractmethod
    def fill(self, address: int, nbytes: int, pattern: bytes, stream: int) -> None:
        """Repeat a pattern: on the stream on CUDA, and at once on the host."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copy between ranges that do not overlap: on the stream on CUDA, at once on the host."""

    @abstractmethod
    def new_heap(self, options: HeapOptions, policy: Policy) -> tuple[Heap, Callable[[], None]]:
        """Return a heap, and what to call once it is closed and its streams are done."""

    def raise_deferred(self, heap: Heap) -> None:  # noqa: B027
        """Raise the first device error that the heap recorded in a call that cannot raise."""


def shortest_period(pattern: bytes) -> bytes:
    """Return the first 1, 2 or 4 bytes of a pattern if it only repeats them, or else all of it."""
    for width in (1, 2, 4):
        if pattern[:width] * (len(pattern) // width) == pattern:
            return pattern[:width]
    return pattern
