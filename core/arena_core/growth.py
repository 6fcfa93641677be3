"""Chooses the size and the address of an arena's next segment."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import NamedTuple

from arena_core._native import Ranges
from arena_core.address_space import AddressSpace, Region, modest_region
from arena_core.sizes import GIB, MIB, round_up
from arena_core.spans import Span

_STEP = 2 * MIB


@dataclass
class Scarcity:
    """The system's limits that an arena must grow within, as its source of segments knows them.

    Attributes:
        segments_left: How many more segments the broker has descriptors for.
        region_bytes: The most addresses to reserve at once, for a client that maps them too.
    """

    segments_left: int = sys.maxsize
    region_bytes: int = sys.maxsize

    def step(self, extent: int) -> int:
        """Return the least to grow by. It rises as descriptors run low, so that they last."""
        return extent // max(min(self.segments_left // 16, 128), 4)


class Plan(NamedTuple):
    """The sizes to ask for. With no ``region``, the segment goes wherever there is room."""

    least: int
    wanted: int
    region: Region | None = None
    address: int = 0


class Growth:
    """It has no lock, so the caller must hold the one that guards the address space."""

    def __init__(
        self, ranges: Ranges, space: AddressSpace, unit: int, limit: int, scarcity: Scarcity
    ) -> None:
        self._ranges = ranges
        self._space = space
        self._unit = unit
        self._limit = limit
        self._scarcity = scarcity
        self._regions: dict[Region, bool] = {}  # whether each is private; the newest last

    def _live_regions(self, private: bool) -> list[Region]:
        self._regions = {region: kind for region, kind in self._regions.items() if region.spans}
        return [region for region, kind in self._regions.items() if kind == private]

    def gaps(self, private: bool) -> list[Span]:
        """Return the spans that trimming has left unmapped."""
        return [gap for each in self._live_regions(private) for gap in each.unmapped(each.extent)]

    def show_gaps(self) -> bool:
        """Let the heap choose places in the gaps. False if a capture forbids that."""
        return all(self._ranges.show_gaps(self.gaps(kind), kind) for kind in (False, True))

    def plan_alone(self, size: int) -> Plan:
        """Plan a segment that cannot merge. It is made larger, so that later blocks fit in it."""
        held = sum(mapping.size for mapping in self._space.all())
        return Plan(*self._sizes(self._ranges.footprint(size), min(held // 4, 64 * MIB)))

    def plan(self, size: int, stream: int, private: bool, use_gaps: bool) -> Plan | None:
        """Plan the first segment that a block lacks. None if it lacks nothing."""
        need = self._ranges.footprint(size)
        # The gaps count, so that a trimmed arena grows by the same steps as an untrimmed one.
        extent = sum(region.extent - region.base for region in self._regions if region.spans)
        spare = self._scarcity.step(extent)
        if block := self._ranges.aim(size, stream, private):
            holders = (r for r in self._live_regions(private) if r.base <= block[0] < r.extent)
            region = next(holders, None)
            return self._fill(region, block, spare, region.extent) if region else None
        region = self._region_with_room(private, round_up(need, _STEP) + spare)
        if not region:
            return Plan(*self._sizes(need, spare))
        top = region.extent if use_gaps else region.top
        begin = top - self._ranges.free_below(top, stream, private)
        least, wanted = self._sizes(begin + need - top, spare)
        if extent + wanted > self._limit and use_gaps and self.gaps(private):
            wanted = least  # the rest of the quota is needed for the gaps
        return self._fill(region, (begin, top + least), need + wanted, top + wanted)

    def _sizes(self, need: int, spare: int) -> tuple[int, int]:
        least = round_up(max(need, 1), self._unit)
        return least, round_up(max(least, spare), max(self._unit, _STEP))

    def _fill(self, region: Region, block: Span, spare: int, ceiling: int) -> Plan | None:
        """Plan a segment for the lowest unmapped part of ``block``, ending below ``ceiling``."""
        for begin, end in region.unmapped(ceiling):
            if begin < block[1] and block[0] < end:
                start = max(begin, block[0] - block[0] % max(self._unit, _STEP))
                least, wanted = self._sizes(min(end, block[1]) - start, spare)
                return Plan(least, min(wanted, end - start), region, start)
        return None

    def place(self, plan: Plan, size: int, private: bool) -> tuple[Region, int]:
        """Return where to map a leased segment. A trim or a finalizer may have spoilt the plan."""
        region, begin = plan.region, plan.address
        if region and region.spans:
            free = region.unmapped(region.base + region.size - 1)
            if any(low <= begin and begin + size <= high for low, high in free):
                return region, begin
        if region := self._region_with_room(private, size):
            return region, region.extent
        # Twice the limit, because a block that no gap can hold goes above them all.
        roomy = round_up(2 * max(self._limit, size), GIB)
        allowed = min(roomy, self._scarcity.region_bytes, modest_region())
        region = self._space.new_region(round_up(max(allowed, size + 1), max(self._unit, _STEP)))
        self._regions[region] = private
        return region, region.base

    def _region_with_room(self, private: bool, size: int) -> Region | None:
        for region in self._live_regions(private)[-1:]:
            # A region is never filled to its last byte, or it could merge with the next region.
            if region.extent + size < region.base + region.size:
                return region
        return None
