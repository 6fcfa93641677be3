"""Bugs as the user reads them: what happened, and the places in their code."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

KINDS = ("use-after-free", "stale-write", "overrun", "leak", "uninitialised-read")
DEBUG_HINT = "for the lines involved, use debug=True or `arena-broker run --debug`"

_FIGURE = re.compile(r"0x[0-9a-f]+|-?\d[\d,.]*( ?([KMGT]iB|bytes?|B)\b)?")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


Place = tuple[Frame, ...]  # innermost first; empty if unknown


def format_place(label: str, place: Place) -> list[str]:
    """Return the lines of a report that show one place."""
    if not place:
        return []
    source = linecache.getline(place[0].file, place[0].line).strip()
    return [
        f"  {label} at {place[0]}",
        *([f"      {source}"] if source else []),
        # A comprehension has a frame of its own, on its caller's line.
        *(f"    called from {outer}" for inner, outer in pairwise(place) if inner[:2] != outer[:2]),
    ]


def format_places(allocated: Place, viewed: Place, reclaimed: Place) -> list[str]:
    """Return the lines that show a block's life. A view on the allocating line is left out."""
    return [
        *format_place("allocated", allocated),
        *format_place("viewed", () if viewed == allocated else viewed),
        *format_place("reclaimed", reclaimed),
    ]


@dataclass(frozen=True)
class Finding:
    """One bug. Places are known in debug mode only.

    Attributes:
        kind: use-after-free, uninitialised-read, stale-write, overrun or leak.
        summary: One sentence on what happened.
        nbytes: The block's size, or all that a leaking site holds.
        offset: Of the first changed byte, from the block's start.
        allocated: Where the block was allocated.
        viewed: Where its latest raw view was made.
        reclaimed: Where it was reclaimed.
        used: The bad use; for a raw write, which nothing can intercept, where it was noticed.
        bytes_per_step: How fast a leak grows.
        count: How many times the bug was met. The other fields describe the first time.
    """

    kind: str
    summary: str
    nbytes: int = 0
    offset: int | None = None
    allocated: Place = ()
    viewed: Place = ()
    reclaimed: Place = ()
    used: Place = ()
    bytes_per_step: float | None = None
    count: int = 1

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for the same bug met again, whatever the step, the sizes and the addresses."""
        what = "" if self.kind == "leak" else _FIGURE.sub("", self.summary)
        return self.kind, what, self.allocated, self.reclaimed, self.used

    def as_dict(self) -> dict[str, object]:
        """Return the fields in a form that JSON can hold."""
        return {
            name: [frame._asdict() for frame in value] if isinstance(value, tuple) else value
            for name, value in vars(self).items()
        }

    def __str__(self) -> str:
        stale_use = self.kind == "use-after-free"
        lines = format_places(self.allocated, self.viewed, self.reclaimed)
        if self.used and self.used == self.reclaimed and not stale_use:
            lines.append("  noticed there too")
        else:
            label = {"use-after-free": "used", "uninitialised-read": "read"}.get(self.kind)
            lines += format_place(label or "noticed", self.used)
        if stale_use and not lines:
            lines.append(f"  {DEBUG_HINT}")
        if self.count > 1:
            lines.append(f"  seen {self.count:,} times")
        return "\n".join([f"{self.kind}: {self.summary}", *lines])
