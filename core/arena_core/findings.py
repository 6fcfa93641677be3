"""Bugs as the user reads them: what happened, and the places in their code."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

KINDS = ("use-after-free", "stale-write", "overrun", "leak", "uninitialised-read")
DEBUG_HINT = "for the lines involved, use debug=True or `arena-broker run --debug`"

_FIGURE = re.compile(r"0x[0-9a-f]+|-?\d[\d,.]*( ?([KMGT]iB|bytes?|B)\b)?")
# Control characters, line breaks, marks that reorder the text after them, and surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Write control characters as escapes, so that a terminal shows them and does not obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return printable(f"{self.file}:{self.line} in {self.function}")


Place = tuple[Frame, ...]  # innermost first; empty if unknown


class LibraryCall(tuple[Frame, ...]):
    """A place where the user's code has called a library. ``inside`` is the library's own line."""

    inside: Frame


def library_line(place: Place) -> Frame | None:
    return place.inside if isinstance(place, LibraryCall) else None


def frames_of(place: Place) -> tuple[Frame, ...]:
    """Return the library's line, if there is one, and then the user's."""
    return (place.inside, *place) if isinstance(place, LibraryCall) else place


def _with_source(heading: str, frame: Frame) -> list[str]:
    source = linecache.getline(frame.file, frame.line).strip().expandtabs()
    return [f"{heading} {frame}", *([f"      {printable(source)}"] if source else [])]


def format_place(label: str, place: Place) -> list[str]:
    """Return the lines of a report that show one place."""
    if not place:
        return []
    inside = library_line(place)
    return [
        *_with_source(f"  {label} at", place[0]),
        *(_with_source("    inside", inside) if inside else []),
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
        nbytes: The block's size, or how much a leaking site has grown.
        offset: Of the first changed byte, from the block's start.
        allocated: Where the block was allocated.
        viewed: Where its latest raw view was made.
        reclaimed: Where it was reclaimed.
        used: The bad use; for a raw write, which nothing can intercept, where it was noticed.
        bytes_per_step: How fast a leak grows.
        count: How many times the bug was met. The other fields describe the first time.
        test: The pytest test that was running when it was first met.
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
    test: str = field(default="", compare=False)

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for the same bug met again, whatever the step, the sizes and the addresses.

        Where a raw write is noticed, and which of a library's lines reads an array, are chance.
        """
        rest: object
        if self.kind == "leak":
            rest = ()
        elif not self.allocated:
            rest = _FIGURE.sub("", self.summary), self.reclaimed, self.used
        elif self.kind == "overrun":
            rest = (self.offset or 0) < 0
        elif self.kind == "stale-write":
            rest = self.reclaimed
        else:
            rest = self.used
        return self.kind, frames_of(self.allocated), rest

    @property
    def label_of_use(self) -> str:
        """What a report calls the place ``used``."""
        labels = {"use-after-free": "used", "uninitialised-read": "read", "leak": "kept"}
        return labels.get(self.kind, "noticed")

    def as_dict(self) -> dict[str, object]:
        """Return the fields in a form that JSON can hold, and the library's line of each place."""
        places = {name: value for name, value in vars(self).items() if isinstance(value, tuple)}
        inside = {name: library_line(place) for name, place in places.items()}
        return {
            **vars(self),
            **{name: [frame._asdict() for frame in place] for name, place in places.items()},
            "inside": {name: frame._asdict() for name, frame in inside.items() if frame},
        }

    def __str__(self) -> str:
        stale_use = self.kind == "use-after-free"
        lines = format_places(self.allocated, self.viewed, self.reclaimed)
        if self.used and self.used == self.reclaimed and not stale_use:
            lines.append("  noticed there too")
        else:
            lines += format_place(self.label_of_use, self.used)
        if stale_use and not lines:
            lines.append(f"  {DEBUG_HINT}")
        if self.test:
            lines.append(f"  during {printable(self.test)}")
        if self.count > 1:
            lines.append(f"  seen {self.count:,} times")
        summary = "\n".join(map(printable, self.summary.split("\n")))
        return "\n".join([f"{self.kind}: {summary}", *lines])
