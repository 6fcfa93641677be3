"""A trace in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from arena_core._native import MAX_BLOCK_BYTES
from arena_core.sizes import ALIGNMENT, format_size

VERSION = 1
COLUMNS = ("op", "id", "bytes", "address", "site", "data")  # a plain trace has the first three
FREED = -1  # in place of a size

Column = NDArray[np.int64]

_MOST_BYTES = 1 << 62  # so that any sum of sizes fits in 64 bits


class TraceError(ValueError):
    """A file is not a trace that can be read. The message names the cause.

    Attributes:
        line: Where a CSV file is broken; 0 for a snapshot or a profile.
    """

    def __init__(self, path: str, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.line = line


def add_size(total: int, size: int) -> int:
    """Return a file's running total of sizes, or raise ValueError for one that is out of range."""
    if size < 0:
        raise ValueError(f"a size of {size} bytes is negative")
    if size > MAX_BLOCK_BYTES:
        raise ValueError(f"{size} bytes is over the limit of {format_size(MAX_BLOCK_BYTES)}")
    if total + size > _MOST_BYTES:
        raise ValueError(f"the sizes so far add up to over {_MOST_BYTES} bytes")
    return total + size


class SourceLine(NamedTuple):
    """A call. An operator in a profile or a snapshot has only ``function``."""

    file: str
    line: int
    function: str
    source: str

    def describe(self) -> str:
        return f"{self.file}:{self.line} in {self.function}" if self.file else self.function


Stack = tuple[SourceLine, ...]  # innermost first


class RecordedFinding(NamedTuple):
    time: int
    kind: str
    summary: str
    places: dict[str, Stack]


class Growth(NamedTuple):
    """A segment that joined the arena, or with negative bytes, left it.

    The address is 0 if the file gives only the total of reserved bytes.
    """

    time: int
    address: int
    nbytes: int


class Origin(NamedTuple):
    """The arena that a trace was recorded from."""

    name: str
    device: str
    debug: bool
    first_step: int


@dataclass(frozen=True, eq=False)
class Trace:
    """Time is the number of allocations and frees so far. Blocks are numbered from 0 by birth.

    Attributes:
        sizes: For each block, the bytes asked for.
        born: For each block, the time just before it was allocated.
        died: For each block, the time just before it was freed, or ``duration`` if it never was.
        addresses: For each block; all 0 in a plain trace.
        sites: For each block, a key of ``stacks``, or 0 for none.
        step_ends: The time of each step row. The first ends set-up.
        origin: None for a plain trace, and for another tool's file.
        complete: False if the recording program did not live to finish it.
        source: What kind of file another tool's is, such as "an RMM log"; otherwise empty.
        notes: What the user should know about how another tool's file was read.
    """

    duration: int
    sizes: Column
    born: Column
    died: Column
    addresses: Column
    sites: Column
    step_ends: list[int]
    growth: list[Growth]
    stacks: dict[int, Stack]
    findings: list[RecordedFinding]
    origin: Origin | None
    complete: bool
    source: str = ""
    notes: tuple[str, ...] = ()

    def with_note(self, note: str) -> Trace:
        return replace(self, notes=(note, *self.notes))

    @property
    def has_sites(self) -> bool:
        return bool(self.origin or self.stacks)

    @property
    def has_reserved(self) -> bool:
        return bool(self.origin or self.growth)

    @property
    def has_segments(self) -> bool:
        return any(each.address for each in self.growth)

    @property
    def block_count(self) -> int:
        return len(self.sizes)

    @cached_property
    def footprints(self) -> Column:
        """Each block's size as live bytes count it."""
        return -(-self.sizes // ALIGNMENT) * ALIGNMENT

    def live_bytes(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> Column:
        """Return the bytes that the chosen blocks hold at each time from 0 to ``duration``."""
        changes = np.zeros(self.duration + 2, np.int64)
        changes[self.born[chosen] + 1] = self.footprints[chosen]
        changes[self.died[chosen] + 1] = -self.footprints[chosen]
        return np.cumsum(changes[:-1])

    @cached_property
    def peak_live_bytes(self) -> int:
        return int(self.live_bytes().max())

    def operations(self) -> list[tuple[int, int]]:
        """Return for each time a block, and the size that it is given or ``FREED``."""
        blocks = np.zeros(self.duration + 1, np.int64)
        blocks[self.born] = blocks[self.died] = np.arange(self.block_count)
        sizes = np.full(self.duration, FREED, np.int64)
        sizes[self.born] = self.sizes
        return list(zip(blocks[:-1].tolist(), sizes.tolist(), strict=True))

    def steps(self) -> list[list[tuple[int, int]]]:
        """Return set-up and then each step, as pairs of a block and its size or ``FREED``.

        Operations after the last step row make one more step.
        """
        operations, ends = self.operations(), self.step_ends
        if not ends or ends[-1] < self.duration:
            ends = [*ends, self.duration]
        return [operations[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]
