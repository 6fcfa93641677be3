"""Numbers each name's versions so that they only rise, across an unpublish and a restart too.

A number that began again at 1 would leave a reader waiting for a version newer than its own.
"""

from __future__ import annotations

import json
from pathlib import Path

from arena_broker import logs
from arena_proto import limits

_FORMAT = 1
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class Numbering:
    """Remembers the last number of the names published most recently, in a file if given one."""

    def __init__(self, path: Path | None, most_names: int = 2 * limits.BUFFERS) -> None:
        self._path = path
        self._most_names = most_names
        self._last: dict[str, int] = {}  # the least recently published first
        self._floor = 0  # the highest number of any name that has been forgotten
        if path:
            self._read(path)

    def advance(self, name: str, current: int) -> int:
        """Return the number of a name's next version. ``current`` is 0 if it has none."""
        remembered = self._last.pop(name, current or self._floor)
        number = self._last[name] = remembered + 1
        if len(self._last) > self._most_names:
            self._floor = max(self._floor, self._last.pop(next(iter(self._last))))
        if self._path:
            self._write(self._path)
        return number

    def _read(self, path: Path) -> None:
        try:
            record = json.loads(path.read_bytes())
            if record["format"] != _FORMAT:
                raise ValueError(f"its format is {record['format']}, not {_FORMAT}")
            last = {name: int(number) for name, number in record["last"].items()}
            floor = int(record["floor"])
            if not all(0 <= number < 1 << 63 for number in (floor, *last.values())):
                raise ValueError("a number is out of range")
            self._floor, self._last = floor, last
        except FileNotFoundError:
            pass
        except _DAMAGE as error:
            logs.warning("versions", f"versions start at 1, because {path} is unreadable: {error}")

    def _write(self, path: Path) -> None:
        # No fsync: whatever loses the page cache also ends every reader.
        record = json.dumps({"format": _FORMAT, "floor": self._floor, "last": self._last})
        draft = path.with_name(path.name + ".new")
        try:
            draft.unlink(missing_ok=True)
            with draft.open("x") as file:  # never through a link that another user has put there
                file.write(record)
            draft.replace(path)
        except OSError as error:
            logs.warning("versions", f"version numbers could not be saved for a restart: {error}")
