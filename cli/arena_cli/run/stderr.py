"""Prints to the run's standard error, whatever the program has done with its own."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys

FileId = tuple[int, int]


def file_id(fd: int) -> FileId | None:
    with contextlib.suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


class Stderr:
    """It keeps a copy of the descriptor, since pytest and Jupyter redirect the original.

    Args:
        runs: The file that ``run`` itself has as its standard error.
    """

    def __init__(self, runs: FileId | None) -> None:
        self._runs = runs
        self._copy = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 3) if self._is_runs(2) else None

    def _is_runs(self, fd: int | None) -> bool:
        return fd is not None and self._runs is not None and file_id(fd) == self._runs

    def forked(self) -> None:
        """Close the copy, with which a daemon would keep its parent's pipe open."""
        if self._copy and self._is_runs(self._copy):
            os.close(self._copy)
        self._copy = None

    def print(self, text: str) -> bool:
        """Return whether the text went to the run's standard error, and not to this process's."""
        fd = self._copy if self._copy and self._is_runs(self._copy) else 2
        with contextlib.suppress(OSError):
            with open(fd, "w", errors="backslashreplace", closefd=False) as raw:
                raw.write(text + "\n")
            return self._is_runs(fd)
        return False


class Silence(Stderr):
    """For a caller that shows the findings itself."""

    def __init__(self) -> None:
        super().__init__(None)

    def print(self, text: str) -> bool:
        return False


def flush_program_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
            stream.flush()
