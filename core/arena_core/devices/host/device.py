"""The host device."""

from __future__ import annotations

import ctypes
import errno
import math
import os
import platform
from collections.abc import Callable, Iterable

from arena_core._native import Heap, HeapOptions, fill_words
from arena_core.devices.base import Device, Segment, Stream, shortest_period
from arena_core.devices.host import pages
from arena_core.devices.host.streams import HostStream, Scheduler
from arena_core.errors import OutOfMemoryError
from arena_core.policy import Policy
from arena_core.sizes import KIB, format_size

_CACHED_BYTES = 256 * KIB  # a wide fill copies from a prefix this long, which stays in cache


class HostDevice(Device):
    name = uuid = "host"
    ordinal = None
    granularity = 64 * KIB  # the largest page size of the supported machines
    uses_host_memory = host_addressable = True
    queues_work = needs_context = False

    def __init__(self) -> None:
        super().__init__()
        self.model = f"{platform.machine()} shared memory"
        self._scheduler = Scheduler()

    def handle_kinds(self) -> list[str]:
        return ["fd"]

    def create(self, segment_id: int, size: int, kind: str, *, zero: bool, draft: bool) -> Segment:
        try:
            return Segment(segment_id, size, fd=pages.create("arena-segment", size, draft=draft))
        except OSError as error:
            if error.errno not in (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE):
                raise
            raise OutOfMemoryError(
                f"the system refused a segment of {format_size(size)}: {error.strerror}",
                requested=size,
            ) from error

    def freeze(self, segment: Segment) -> None:
        assert segment.fd is not None
        pages.freeze(segment.fd)

    def destroy(self, segment: Segment, *, revoke: bool) -> None:
        assert segment.fd is not None
        if revoke:
            pages.revoke(segment.fd, segment.size)
        os.close(segment.fd)

    def memory(self) -> tuple[int, int]:
        return pages.system_memory()

    reserve = staticmethod(pages.reserve)
    unreserve = staticmethod(pages.unreserve)
    unmap = staticmethod(pages.unmap)

    def map(self, address: int, segment: Segment, *, writable: bool = True) -> None:
        if segment.fd is None:
            pages.map_private(address, segment.size)
        else:
            pages.map_shared(address, segment.size, segment.fd, writable=writable)

    def new_stream(self) -> Stream:
        return HostStream(self._scheduler)

    def handle_of(self, stream: object, *, allocating: bool = False) -> int:
        if not isinstance(stream, HostStream) or stream.scheduler is not self._scheduler:
            raise TypeError(f"{stream!r} is not a host stream of this process; see new_stream()")
        return stream.handle

    def synchronize(self, streams: Iterable[int] | None, *, check: bool = True) -> None:
        for stream in self._scheduler.wait(streams):
            if check:
                stream.raise_failure()

    def idle(self, stream: int) -> bool:
        with self._scheduler.lock:
            found = self._scheduler.streams.get(stream)
            return not found or found.done_before(math.inf)

    def read(self, host: int, address: int, nbytes: int) -> None:
        ctypes.memmove(host, address, nbytes)

    def write(self, address: int, host: int, nbytes: int) -> None:
        ctypes.memmove(address, host, nbytes)

    def fill(self, address: int, nbytes: int, pattern: bytes, stream: int) -> None:
        pattern = shortest_period(pattern)
        if len(pattern) == 1:
            ctypes.memset(address, pattern[0], nbytes)
        elif len(pattern) == 4 and address % 4 == 0:
            fill_words(address, address + nbytes, int.from_bytes(pattern, "little"))
        else:
            ctypes.memmove(address, pattern, len(pattern))
            done = stretch = len(pattern)
            while done < nbytes:
                stretch = done if done <= _CACHED_BYTES else stretch
                ctypes.memmove(address + done, address, min(stretch, nbytes - done))
                done += stretch

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def new_heap(self, options: HeapOptions, policy: Policy) -> tuple[Heap, Callable[[], None]]:
        heap = Heap.on_host(options, policy.word)
        collect = heap.collect
        self._scheduler.after_work.add(collect)
        return heap, lambda: self._scheduler.after_work.discard(collect)
