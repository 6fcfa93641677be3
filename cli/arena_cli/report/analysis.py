"""Reduces a trace of any length to the few thousand numbers that a page can show."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from arena_client.tracing.format import Column, Stack, Trace

NAMED_GROUPS = 7  # as many colours as can be told apart; the rest share one
FREE, UNMAPPED = -1, -2  # what a cell of the map holds, if not a block

_LISTED_GROUPS = 20
_TIME_BUCKETS = 300
_LIFETIMES = ("Made in set-up", "Outlives the step that made it", "Freed within its step")


@dataclass(frozen=True)
class Group:
    """The blocks of one call site, or in a plain trace, of one kind of lifetime."""

    stack: Stack
    label: str  # for a group with no stack
    bytes_at_peak: int
    bytes_at_end: int
    allocations: int
    largest: int


class Timeline(NamedTuple):
    times: Column
    live: list[Column]  # for each colour
    reserved: Column


class Layout(NamedTuple):
    """The segments at the peak, laid end to end in address order and cut into equal cells."""

    cell_bytes: int
    blocks: Column  # for each cell: the block at its middle, FREE or UNMAPPED
    breaks: Column  # where a segment does not adjoin the one before, in bytes from the start
    segments: int
    reserved: int
    largest_gap: int


class Analysis:
    """What a page says of one trace.

    Attributes:
        peak_time: The first time at which live bytes are highest.
        groups: The largest holders at that time, the largest first.
        colours: For each block, its group's rank, or ``NAMED_GROUPS`` for all lower ranks.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._live = trace.live_bytes()
        changes = np.zeros(trace.duration + 1, np.int64)
        for growth in trace.growth:
            changes[growth.time] += growth.nbytes
        self._reserved = np.cumsum(changes)
        self.peak_time = int(self._live.argmax())
        self.peak_live = int(self._live[self.peak_time])
        self.peak_reserved = int(np.cumsum([0, *(each.nbytes for each in trace.growth)]).max())
        self._at_peak = (trace.born < self.peak_time) & (trace.died >= self.peak_time)
        self.groups, self.group_count, ranks = self._rank_groups()
        self.colours = np.minimum(ranks, NAMED_GROUPS)

    def step_at(self, time: int) -> int:
        """Return the number of the step whose operation brought the trace to this time."""
        return self.first_step + int(np.searchsorted(self.trace.step_ends, time))

    @property
    def first_step(self) -> int:
        return self.trace.origin.first_step if self.trace.origin else 0

    def _classify(self) -> tuple[Column, list[tuple[Stack, str]]]:
        """Return each block's group, and each group's stack and label."""
        trace = self.trace
        if not trace.has_sites:
            ends = np.array([*trace.step_ends, trace.duration])
            step = np.searchsorted(ends, trace.born, side="right")
            kinds = np.where(step == 0, 0, np.where(trace.died >= ends[step], 1, 2))
            return kinds, [((), label) for label in _LIFETIMES]
        # Two sites may read the same, as when a module is loaded twice.
        sites, of_block = np.unique(trace.sites, return_inverse=True)
        numbers: dict[Stack, int] = {}
        merged = [numbers.setdefault(trace.stacks.get(s, ()), len(numbers)) for s in sites.tolist()]
        names = [(stack, "No call site was recorded") for stack in numbers]
        return np.array(merged, np.int64)[of_block], names

    def _rank_groups(self) -> tuple[list[Group], int, Column]:
        trace = self.trace
        of_block, names = self._classify()
        at_peak, at_end, largest = np.zeros((3, len(names)), np.int64)
        np.add.at(at_peak, of_block, trace.footprints * self._at_peak)
        np.add.at(at_end, of_block, trace.footprints * (trace.died == trace.duration))
        np.maximum.at(largest, of_block, trace.sizes)
        counts = np.bincount(of_block, minlength=len(names))
        order = np.lexsort((-largest, -at_end, -at_peak, counts == 0))
        count = int(np.count_nonzero(counts))
        groups = [
            Group(*names[i], int(at_peak[i]), int(at_end[i]), int(counts[i]), int(largest[i]))
            for i in map(int, order[: min(count, _LISTED_GROUPS)])
        ]
        return groups, count, np.argsort(order)[of_block]

    def timeline(self) -> Timeline:
        """Sample each stretch of time at its extremes, so that no spike is lost."""
        edges = np.unique(np.linspace(0, len(self._live), _TIME_BUCKETS + 1).astype(np.int64))
        chosen = {0, self.trace.duration}
        for begin, end in pairwise(edges.tolist()):
            live, reserved = self._live[begin:end], self._reserved[begin:end]
            chosen.update(begin + int(i) for i in (live.argmax(), live.argmin(), reserved.argmax()))
        times = np.array(sorted(chosen), np.int64)
        colours = range(min(self.group_count, NAMED_GROUPS + 1))
        layers = [self.trace.live_bytes(self.colours == colour)[times] for colour in colours]
        return Timeline(times, layers, self._reserved[times])

    def layout(self, cells: int) -> Layout | None:
        """Return the map at the peak, or None if the trace has no addresses or nothing live."""
        trace, segments = self.trace, {}
        for time, address, nbytes in trace.growth:
            if time < self.peak_time:
                segments[address] = nbytes  # negative once it has gone
        spans = sorted((address, size) for address, size in segments.items() if size > 0)
        if not (spans and trace.has_segments and self.peak_live):
            return None
        addresses, sizes = np.array(spans, np.int64).T
        starts, reserved = np.cumsum(sizes) - sizes, int(sizes.sum())

        blocks = np.flatnonzero(self._at_peak & (trace.sizes > 0))
        blocks = blocks[np.argsort(trace.addresses[blocks])]
        begins = trace.addresses[blocks]
        ends = begins + trace.footprints[blocks]

        cell_bytes = -(-reserved // cells)
        middles = np.arange(cells) * cell_bytes + cell_bytes // 2
        segment = np.searchsorted(starts, middles, side="right") - 1
        probes = addresses[segment] + middles - starts[segment]
        nearest = np.searchsorted(begins, probes, side="right") - 1
        held = np.where((nearest >= 0) & (probes < ends[nearest]), blocks[nearest], FREE)
        held[middles >= reserved] = UNMAPPED
        gap = _largest_gap(addresses, addresses + sizes, begins, ends)
        breaks = starts[1:][addresses[1:] != (addresses + sizes)[:-1]]
        return Layout(cell_bytes, held, breaks, len(spans), reserved, gap)


def _largest_gap(lows: Column, highs: Column, begins: Column, ends: Column) -> int:
    """Return the longest run of the segments' addresses that no block covers."""
    # A gap opens at a block's end or a run of segments' start, and closes at the next begin or end.
    opens = np.sort(np.concatenate([np.setdiff1d(lows, highs), ends]))
    closes = np.sort(np.concatenate([np.setdiff1d(highs, lows), begins]))
    return max(0, int((closes - opens).max()))
