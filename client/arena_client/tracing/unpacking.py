"""Gives a file's bytes, gzipped or not, and holds the limits on their size."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from typing import Any

from arena_core.sizes import format_size

MOST_WHOLE_BYTES = 1 << 30  # of a snapshot or a profile, which is parsed in memory

_GZIP = b"\x1f\x8b"
_PIECE = 1024
_MOST_EXPANSION = 500  # gzip can reach about 1,000
_FREE_EXPANSION = 1 << 20  # bytes that any file may unpack to
_FREE_CONTAINERS = 100_000
_BYTES_PER_CONTAINER = 8


class CutShortError(ValueError):
    def __init__(self) -> None:
        super().__init__("the compressed file is cut short")


def unpacked(file: io.BufferedReader) -> io.BufferedReader:
    """Return the file's content. Reading it raises ValueError if the compression is broken."""
    return io.BufferedReader(_Gunzipped(file)) if file.peek(2)[:2] == _GZIP else file


def read_whole(content: io.BufferedReader, limit: int = MOST_WHOLE_BYTES) -> bytes:
    known = os.fstat(content.fileno()).st_size if content.seekable() else 0
    whole = io.BytesIO()
    while max(known, whole.tell()) <= limit:
        if not whole.write(content.read(1 << 20)):
            return whole.getvalue()
    raise ValueError(f"the file holds over {format_size(limit)}; record a shorter run")


def check_containers(count: int, nbytes: int) -> None:
    """An empty list takes a byte or two in a file, and 64 in memory."""
    if count > _FREE_CONTAINERS + nbytes // _BYTES_PER_CONTAINER:
        raise ValueError(
            f"the file has over one list or dictionary in every {_BYTES_PER_CONTAINER} bytes"
        )


class _Counted(io.RawIOBase):
    """Counts the bytes that gzip takes, since a pipe cannot tell its position."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.count = 0

    def read(self, size: int = _PIECE) -> bytes:
        data = self._file.read(min(size, _PIECE))
        self.count += len(data)
        return data


class _Gunzipped(io.RawIOBase):
    """Unpacks one small piece at a time, and wholly, so that a bomb shows before it is parsed."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._packed = _Counted(file)
        self._gzip = gzip.GzipFile(fileobj=self._packed, mode="rb")
        self._piece = io.BytesIO()
        self._count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        data = self._unpack()
        self._count += len(data)
        if self._count > _FREE_EXPANSION + _MOST_EXPANSION * self._packed.count:
            raise ValueError(
                f"the file unpacks to over {_MOST_EXPANSION} times its size; "
                "if you trust it, gunzip it first"
            )
        self._piece = io.BytesIO(data)
        return self._piece.readinto(buffer)

    def _unpack(self) -> bytes:
        try:
            return self._gzip.read1(_PIECE * 1024)
        except EOFError:
            raise CutShortError from None
        except (gzip.BadGzipFile, zlib.error) as error:
            if repr(_GZIP[:1]) in str(error):  # how gzip reports half of a member's signature
                raise CutShortError from None
            raise ValueError(f"the compressed file is damaged ({error})") from None
