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

_FORMAT = 1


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
            draft.replace(self._path)

    def read(self) -> Record:
        try:
            record = json.loads(self._path.read_text())
            if record["format"] != _FORMAT:
                raise ValueError(f"its format is {record['format']}, not {_FORMAT}")
            leased, attached = (
                [(int(segment_id), int(size)) for segment_id, size in record[kind]]
                for kind in ("leased", "attached")
            )
            return Record(str(record["name"]), leased, attached)
        except FileNotFoundError:  # nothing had been granted yet
            return Record("a new client", [], [])
        except (ValueError, KeyError, TypeError) as error:
            raise StartupError(
                f"cannot tell how much a running client holds, because {self._path} is "
                f"unreadable ({error}); stop that client, or delete the file"
            ) from error

    def remove(self) -> None:
        for path in (self._path, self._path.with_suffix(".new"), self._lock):
            path.unlink(missing_ok=True)


def survivors(directory: Path) -> Iterator[tuple[Journal, Record]]:
    """Yield the journals of clients that are still running, and remove the rest."""
    for key in {path.stem for path in directory.iterdir()}:
        if (journal := Journal(directory, key)).locked():
            yield journal, journal.read()
        else:
            journal.remove()
