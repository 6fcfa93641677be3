"""Records on disk what each client holds, so that a new broker can count the survivors.

A client has two files. The broker writes ``KEY.json`` before it grants anything. The client
keeps ``KEY.lock`` locked, even while it is suspended, and the kernel unlocks it when it dies.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from arena_broker.errors import StartupError
from arena_core import linux
from arena_core._native import MAX_BLOCK_BYTES
from arena_core.findings import printable
from arena_core.sizes import MIB, format_size

_FORMAT = 1
_MOST_BYTES = 4 * MIB  # several times what a client's most segments take
_LONGEST_NAME = 1000


@dataclass(frozen=True)
class Record:
    name: str
    leased: list[tuple[int, int]]  # segment id and size
    attached: list[tuple[int, int]]


def key_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()[:32]


class Journal:
    def __init__(self, directory: Path, key: str) -> None:
        self.key = key
        self._path = directory / f"{key}.json"
        self._lock = directory / f"{key}.lock"

    def lock(self) -> BinaryIO:
        """Return an open file that holds the lock, for the client to keep."""
        self._lock.touch(0o600)
        fcntl.flock(file := self._lock.open("rb"), fcntl.LOCK_SH | fcntl.LOCK_NB)
        return file

    def locked(self) -> bool:
        """Say whether the client is alive. If the lock cannot be tested, assume that it is."""
        try:
            with self._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def write(self, record: Record) -> None:
        # No fsync: whatever loses the page cache also ends every client.
        draft = self._path.with_suffix(".new")
        # If the directory has been wiped, the next broker asks the client what it holds.
        with contextlib.suppress(FileNotFoundError):
            draft.write_text(json.dumps({"format": _FORMAT, **vars(record)}))
            try:  # ext4 writes a file to disk when it replaces another, which takes a millisecond
                linux.exchange(draft, self._path)
                draft.unlink()
            except OSError:  # it is the first record, or this file system cannot swap names
                draft.replace(self._path)

    def read(self) -> Record:
        try:
            return _parse(self._path)
        except FileNotFoundError:  # nothing had been granted yet
            return Record("a new client", [], [])
        except (OSError, ValueError, RecursionError) as error:
            raise StartupError(
                f"cannot tell how much a running client holds, because {self._path} is "
                f"unreadable ({error}); stop that client, or delete the file"
            ) from error

    def remove(self) -> None:
        for path in (self._path, self._path.with_suffix(".new"), self._lock):
            with contextlib.suppress(OSError):  # what cannot be removed counts for nothing anyway
                path.unlink()


def _parse(path: Path) -> Record:
    with path.open("rb") as file:
        if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {format_size(_MOST_BYTES)}")
    match json.loads(data):
        case {"format": int(number)} if number != _FORMAT:
            raise ValueError(f"its format is {number!s:.20}, not {_FORMAT}")
        case {"format": int(), "name": str(name), "leased": list(own), "attached": list(shared)}:
            name = printable(name[:_LONGEST_NAME])
            return Record(name, list(map(_segment, own)), list(map(_segment, shared)))
    raise ValueError("it lacks a format, a name or a list of segments")


def _segment(entry: object) -> tuple[int, int]:
    match entry:
        case [int(number), int(size)] if 0 <= number < 1 << 64 and 0 <= size <= MAX_BLOCK_BYTES:
            return int(number), int(size)
    raise ValueError(f"{entry!r:.60} is not a segment's id and size")


def survivors(directory: Path) -> Iterator[tuple[Journal, Record]]:
    """Yield the journals of clients that are still running, and remove the rest."""
    for key in {path.stem for path in directory.iterdir()}:
        if (journal := Journal(directory, key)).locked():
            yield journal, journal.read()
        else:
            journal.remove()
