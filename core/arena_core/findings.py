"""Bugs as the user reads them: what happened, and the places in their code."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from typing import NamedTuple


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
        *(f"    called from {frame}" for frame in place[1:]),
    ]


@dataclass(frozen=True)
class Finding:
    """One bug. Places are known in debug mode only.

    Attributes:
        kind: use-after-free, stale-write, overrun or leak.
        summary: One sentence on what happened.
        nbytes: The block's size, or all that a leaking site holds.
        offset: Of the first changed byte, from the block's start.
        allocated: Where the block was allocated.
        viewed: Where its latest raw view was made.
        reclaimed: Where it was reclaimed.
        used: The bad use; for a raw write, which nothing can intercept, where it was noticed.
    """

    kind: str
    summary: str
    nbytes: int = 0
    offset: int | None = None
    allocated: Place = ()
    viewed: Place = ()
    reclaimed: Place = ()
    used: Place = ()

    def as_dict(self) -> dict[str, object]:
        """Return the fields in a form that JSON can hold."""
        return {
            name: [frame._asdict() for frame in value] if isinstance(value, tuple) else value
            for name, value in vars(self).items()
        }

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.kind}: {self.summary}",
                *format_place("allocated", self.allocated),
                *format_place("viewed", self.viewed),
                *format_place("reclaimed", self.reclaimed),
                *format_place("used" if self.kind == "use-after-free" else "noticed", self.used),
            ]
        )
