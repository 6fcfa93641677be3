"""The copy of a paused arena's contents, in this process's memory or in an unlinked file."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import errno
import mmap
import os
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from arena_core.devices.base import Device
from arena_core.devices.host.pages import system_memory
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import format_size
from arena_core.spans import Span, merge, subtract, total


class Spill:
    """Room for some spans of device memory, packed end to end.

    Raises:
        OutOfMemoryError: The system's memory, the cgroup or the disk has no room.
    """

    def __init__(self, spans: Sequence[Span], directory: Path | None) -> None:
        self._spans = merge(spans)
        self.nbytes = total(self._spans)
        size = max(self.nbytes, 1)  # a mapping cannot be empty
        place = f"in {directory}" if directory else "in memory"
        try:
            self._pages = _in_file(size, directory) if directory else _in_memory(size)
        except OSError as error:
            message = f"cannot keep a copy of {format_size(size)} {place}: {error.strerror}"
            if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OutOfMemoryError(message, requested=size) from error
            raise ArenaError(message) from error
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self._places = list(accumulate((end - begin for begin, end in self._spans), initial=first))

    def save(self, device: Device) -> None:
        for (begin, end), host in zip(self._spans, self._places, strict=False):
            device.read(host, begin, end - begin)

    def restore(self, device: Device, wanted: Sequence[Span]) -> None:
        """Copy back the parts that lie within ``wanted``."""
        for begin, end in subtract(self._spans, subtract(self._spans, wanted)):
            index = bisect.bisect(self._spans, begin, key=lambda span: span[0]) - 1
            device.write(begin, self._places[index] + begin - self._spans[index][0], end - begin)

    def close(self) -> None:
        self._pages.close()


def _in_memory(size: int) -> mmap.mmap:
    # Linux grants the mapping whatever its size, and kills the process if the pages run out.
    if size > (available := system_memory()[0]):
        raise OSError(errno.ENOMEM, f"only {format_size(available)} is available")
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel may have no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _in_file(size: int, directory: Path) -> mmap.mmap:
    with tempfile.TemporaryFile(dir=directory, prefix="arena-spill-") as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would raise SIGBUS later
        return mmap.mmap(file.fileno(), size)
