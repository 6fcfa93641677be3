"""The file that a recording goes to."""

from __future__ import annotations

import contextlib
import fcntl
import gzip
import os
import stat

from arena_client.tracing.table import Table
from arena_client.tracing.unpacking import unpacked


class Sink:
    """Each write reaches the kernel whole, so the file is valid whenever the program dies.

    There is no buffer for a forked child to flush. An earlier trace stays until the first write.

    Attributes:
        occupied: Whether the file still holds an earlier trace.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._compress = self.path.endswith(".gz")
        self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        try:
            self.occupied = self._claim()
        except BaseException:
            self._file.close()
            raise

    def _claim(self) -> bool:
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return False
        with contextlib.suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"{self.path} is being recorded to already") from None
        if status.st_size:
            with open(self.path, "rb") as earlier:
                try:
                    Table(unpacked(earlier)).read_header()
                except ValueError:
                    raise ValueError(
                        f"{self.path} exists and is not a trace; remove it, or choose another name"
                    ) from None
        return status.st_size > 0

    def write(self, rows: str) -> None:
        if self.occupied:
            self._file.truncate(0)
            self.occupied = False
        data = rows.encode("ascii")
        # Gzip files may be joined end to end, so each write is a complete one.
        rest = memoryview(gzip.compress(data, 1, mtime=0) if self._compress else data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def close(self) -> None:
        self._file.close()
