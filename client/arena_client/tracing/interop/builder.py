"""Builds a trace from another tool's events, which name blocks by address."""

from __future__ import annotations

import bisect
import re
from array import array
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from arena_client.tracing.format import Growth, Stack, Trace, add_size
from arena_core.sizes import format_size

MOST_FRAMES = 8
LONGEST_NAME = 300

_T = TypeVar("_T")
_LIVE = -1
_MOST_DEVICES = 256
_ADDRESS_LIMIT = 1 << 62
_PYTORCH_FILE = re.compile(r"(?:^|-packages[/\\]|pytorch/)torch[/\\]")


def field(record: Any, name: str, kind: type[_T], default: _T | None = None) -> _T:
    value = record.get(name, default) if isinstance(record, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"a record has no {name!r} of type {kind.__name__}")
    return value


def check_device_count(count: int) -> None:
    if count > _MOST_DEVICES:
        raise ValueError(f"the file has over {_MOST_DEVICES} devices")


def is_pytorch_file(file: str) -> bool:
    return bool(_PYTORCH_FILE.search(file))


def step_marks(ends: Iterable[tuple[str, float]]) -> list[float]:
    """Given when each of PyTorch's named ranges ended, return when each step did."""
    ends = list(ends)
    for prefix in ("ProfilerStep#", "Optimizer.step#"):
        if times := [time for name, time in ends if name.startswith(prefix)]:
            return sorted(times)
    return []


class Segments:
    """Reserved address ranges. PyTorch may unmap any part of an expandable segment."""

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []  # begin and end, in order

    def change(self, address: int, size: int, reserved: bool) -> list[tuple[int, int]]:
        """Return the whole segments that left (with negative sizes), then those that joined."""
        end = _address(address) + add_size(0, size)
        if not size:
            return []
        spans = self.spans
        first, last = bisect.bisect_left(spans, (address,)), bisect.bisect_left(spans, (end,))
        if first and spans[first - 1][1] > address:
            first -= 1
        old = spans[first:last]
        new = [(address, end)] if reserved else []
        if old:
            new = [(a, b) for a, b in [(old[0][0], address), *new, (end, old[-1][1])] if a < b]
        spans[first:last] = new
        return [(a, a - b) for a, b in old] + [(a, b - a) for a, b in new]


class Builder:
    """Takes one device's events in order. Blocks that predate them come first in the trace.

    Attributes:
        notes: What a reader of the trace should know about how it was made.
        early_bytes: The size of the blocks found so far that predate the recording.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._time = self._total_bytes = self._reserved = self._unmatched = 0
        self._blocks = array("q")  # five numbers each: size, born, died, address, site
        self._latest: dict[int, int] = {}  # by address, where its last block is in _blocks
        self._sites: dict[Stack, int] = {(): 0}
        self._step_ends: list[int] = []
        self._segments = Segments()
        self._growth: list[Growth] = []
        self._failures: list[int] = []
        self._early_count = self.early_bytes = 0

    @property
    def empty(self) -> bool:
        return not (self._blocks or self._failures)

    def alloc(self, address: int, size: int, stack: Stack = ()) -> None:
        if self._end(address):  # its free is missing
            self._unmatched += 1
        self._add(address, size, self._time, stack)
        self._time += 1

    def free(self, address: int, size: int) -> None:
        self.was_live(address, size)
        if not self._end(address):
            self._unmatched += 1

    def was_live(self, address: int, size: int, stack: Stack = ()) -> None:
        """A block exists. If no event has named its address, it predates the recording."""
        if address not in self._latest:
            self._early_count += 1
            self.early_bytes += size
            self._add(address, size, -self._early_count, stack)

    def _add(self, address: int, size: int, born: int, stack: Stack) -> None:
        self._total_bytes = add_size(self._total_bytes, size)
        self._latest[_address(address)] = len(self._blocks)
        site = self._sites.setdefault(stack, len(self._sites))
        self._blocks.extend((size, born, _LIVE, address, site))

    def _end(self, address: int) -> bool:
        at = self._latest.get(address)
        if at is None or self._blocks[at + 2] != _LIVE:
            return False
        self._blocks[at + 2] = self._time
        self._time += 1
        return True

    def failed(self, size: int) -> None:
        self._failures.append(min(abs(size), _ADDRESS_LIMIT))

    def step(self) -> None:
        # An optimizer that wraps another ends the same step twice.
        if self._time and self._step_ends[-1:] != [self._time]:
            self._step_ends.append(self._time)

    def segment(self, address: int, size: int, reserved: bool) -> None:
        changes = self._segments.change(address, size, reserved)
        self._growth += (Growth(self._time, *change) for change in changes)

    def reserved(self, total: int) -> None:
        """Set the reserved bytes, for a file that gives no segments."""
        if add_size(0, total) != self._reserved:
            self._growth.append(Growth(self._time, 0, total - self._reserved))
            self._reserved = total

    def peak_bytes(self) -> int:
        """Return the most bytes that were live at once, with no rounding."""
        sizes, born, died = np.array(self._blocks, np.int64).reshape(-1, 5).T[:3]
        changes = np.zeros(self._time + 1, np.int64)
        np.add.at(changes, np.maximum(born + 1, 0), sizes)
        changes[died[died != _LIVE] + 1] = -sizes[died != _LIVE]
        return int(changes.cumsum().max())

    def build(self, source: str) -> Trace:
        blocks, early = np.array(self._blocks, np.int64).reshape(-1, 5), self._early_count
        sizes, born, died, addresses, sites = blocks[np.argsort(blocks[:, 1])].T
        return Trace(
            duration=early + self._time,
            sizes=sizes,
            born=early + born,
            died=early + np.where(died == _LIVE, self._time, died),
            addresses=addresses,
            sites=sites,
            step_ends=[early + time for time in self._step_ends],
            growth=[each._replace(time=each.time and early + each.time) for each in self._growth],
            stacks={site: stack for stack, site in self._sites.items() if site},
            findings=[],
            origin=None,
            complete=True,
            source=source,
            notes=self._all_notes(),
        )

    def _all_notes(self) -> tuple[str, ...]:
        notes = list(self.notes)
        if self._early_count:
            notes.append(
                f"{format_size(self.early_bytes)} was live before the recording began, "
                "and is counted as allocated first."
            )
        if self._unmatched:
            notes.append(
                f"Events are missing from the file ({self._unmatched:,} unmatched). A block ends "
                "when its address is reused, and a second free of an address is ignored."
            )
        if self._failures:
            notes.append(
                f"Allocations failed for lack of memory ({len(self._failures):,} in all). "
                f"The last asked for {format_size(self._failures[-1])}."
            )
        return tuple(notes)


def choose_device(builders: Mapping[str, Builder], device: str | None, source: str) -> Trace:
    """Return the trace of this device, or by default of the one with the highest peak."""
    traces = {name: each.build(f"{source} of {name}") for name, each in builders.items()}
    names = sorted(traces, key=lambda name: -traces[name].peak_live_bytes)
    listing = [f"{name} ({format_size(traces[name].peak_live_bytes)})" for name in names[:16]]
    if device is not None:
        if (name := f"cuda:{device}" if device.isdigit() else device.lower()) not in traces:
            raise ValueError(f"the file has no events on {device!r}, only on {', '.join(listing)}")
        return traces[name]
    if len(names) == 1:
        return traces[names[0]]
    return traces[names[0]].with_note(
        f"This is {names[0]}, the device with the highest peak. "
        f"--trace-device chooses another: {', '.join(listing[1:])}."
    )


def _address(address: int) -> int:
    if not 0 <= address < _ADDRESS_LIMIT:
        raise ValueError(f"address {address:#x} is out of range")
    return address
