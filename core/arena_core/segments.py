"""Keeps a heap supplied with segments, and takes idle ones away again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from arena_core._native import Heap
from arena_core.address_space import AddressSpace, Mapping, Region
from arena_core.devices.base import EVERY_STREAM, Device, Segment
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import GIB, MIB, round_up

_STEP = 2 * MIB
_HEAD = 32 * MIB
_EVERYTHING = 1 << 62


class SegmentSource(Protocol):
    limit: int  # the most that the arena may hold
    merges: bool  # whether its segments can be mapped side by side

    def lease(
        self, least: int, wanted: int, *, private: bool, wait: bool
    ) -> contextlib.AbstractContextManager[Segment]:
        """Obtain ``wanted`` bytes, or failing that ``least``, for the caller to map in the block.

        With ``wait``, other clients are asked for their idle memory first.

        Raises:
            OutOfMemoryError: Not even ``least`` is available.
        """

    def give_back(self, segment_ids: Sequence[int]) -> None:
        """Return segments that are no longer mapped."""


class Segments:
    def __init__(self, heap: Heap, device: Device, source: SegmentSource) -> None:
        self._heap = heap
        self._device = device
        self._source = source
        self.space = AddressSpace(device)
        self._regions: dict[bool, Region] = {}  # where shared and private memory grow
        self._protected: set[int] = set()
        # Held across a lease, so that threads which run out together lease once.
        self._growing = threading.RLock()
        # Never held while the broker is asked for anything: two clients that are both waiting
        # for memory must still be able to give each other their idle segments.
        self._mapping = threading.RLock()
        self._changing = False

    @contextlib.contextmanager
    def _change(self) -> Iterator[bool]:
        """Take the mapping lock, and yield whether this thread was already in a change.

        A finalizer can allocate or trim at any point of its thread's own growth or trim.
        """
        with self._mapping:
            interrupts, self._changing = self._changing, True
            try:
                yield interrupts
            finally:
                self._changing = interrupts

    def grow(self, size: int, stream: int, private: bool, wait: bool) -> None:
        """Add a segment that makes room for a block, unless there is room already."""
        with self._growing:
            if self._heap.ranges.drain_due():
                self.drain()
            if self._heap.ranges.prepare(size, stream, private):
                return
            least, wanted = self._plan(self._heap.ranges.footprint(size), stream, private)
            with self._source.lease(least, wanted, private=private, wait=wait) as segment:
                self._add(segment, stream)

    def grow_head(self, size: int, stream: int) -> None:
        """Lease the start of a large block's room as a separate segment, if no wait is needed.

        Once the block is freed, small ones are placed at its start. They then stop only this
        small segment from being trimmed, and not all of the block's room.
        """
        if size < 8 * _HEAD or not self._source.merges:
            return
        with self._growing, contextlib.suppress(OutOfMemoryError):
            if self._heap.ranges.prepare(size, stream, False):
                return
            if _HEAD < self._plan(size, stream, False)[0] <= self._source.limit:
                with self._source.lease(_HEAD, _HEAD, private=False, wait=False) as segment:
                    self._add(segment, stream)

    def _plan(self, need: int, stream: int, private: bool) -> tuple[int, int]:
        with self._mapping:
            held = sum(mapping.size for mapping in self.space.all())
            if (private or self._source.merges) and not self._changing:
                region = self._region_with_room(private, round_up(need, _STEP) + held // 128)
                if region:
                    need -= self._heap.ranges.free_below(region.top, stream, private)
                spare = held // 128
            else:  # a segment that cannot merge is made larger, so that later blocks fit in it
                spare = min(held // 4, 64 * MIB)
        unit = self._device.granularity
        return round_up(max(need, 1), unit), round_up(max(need, spare, 1), max(unit, _STEP))

    def _region_with_room(self, private: bool, size: int) -> Region | None:
        region = self._regions.get(private)
        # A region is never filled to its last byte, or it could merge with the next region.
        fits = region and region.ends and region.top + size < region.base + region.size
        return region if fits else None

    def _add(self, segment: Segment, stream: int) -> None:
        with self._change() as interrupts:
            if not self._heap.usable:
                raise ArenaError("the arena was closed while it was growing")
            alone = interrupts or bool(segment.ipc_handle)
            if alone:
                mapping = self.space.map_alone(segment)
            else:
                region = self._region_with_room(segment.private, segment.size)
                if not region:
                    # Twice the limit, because trimming leaves gaps below the top.
                    size = 2 * max(self._source.limit, segment.size)
                    region = self.space.new_region(round_up(size, GIB))
                    self._regions[segment.private] = region
                mapping = self.space.map(segment, region, region.top)
            self._heap.ranges.add(mapping.span, stream, mapping.private, not alone)

    def drain(self) -> None:
        """Wait for the device, so that any stream may have the memory that frameworks freed."""
        with self._mapping:
            self._heap.ranges.drain()

    def wait_for_device(self) -> bool:
        """Wait for every stream. False if a capture forbids that."""
        with self._mapping:
            if allowed := not self._heap.capturing(EVERY_STREAM):
                self._device.synchronize(None, check=False)
            return allowed

    def expect_capture(self, capture: int, stream: int) -> None:
        """Say that a capture is about to begin, once no thread is waiting for the device."""
        with self._mapping:
            if not self._heap.capturing(stream):
                self._heap.ranges.drain()
            self._heap.captures.expect(capture, stream)

    def protect(self, size: int, stream: int, private: bool) -> bool:
        """Stop the broker from asking for a block's room back. False if there is no room."""
        with self._mapping:
            span = self._heap.ranges.prepare(size, stream, private)
            if span:
                end = span[0] + self._heap.ranges.footprint(size)
                mappings = self.space.all()
                self._protected.update(m.segment_id for m in mappings if m.overlaps(span[0], end))
            return span is not None

    def trim(self, enough: int = 0, *, spare_reserved: bool = False) -> int:
        """Give back idle segments, the highest first, and return their bytes."""
        gone: list[Mapping] = []
        with self._change() as interrupts:
            if interrupts:
                return 0
            self._heap.ranges.drain()
            spared = self._protected if spare_reserved else set()
            for private in (False, True):
                mappings = {
                    mapping.span: mapping
                    for mapping in self.space.all()
                    if mapping.private == private and mapping.segment_id not in spared
                }
                missing = (enough or _EVERYTHING) - sum(mapping.size for mapping in gone)
                if mappings and missing > 0:
                    spans = self._heap.ranges.withdraw(
                        sorted(mappings, reverse=True), private, missing
                    )
                    gone += (mappings[span] for span in spans)
            self._protected.difference_update(mapping.segment_id for mapping in gone)
            self.space.discard(gone)
        if gone:
            self._source.give_back([mapping.segment_id for mapping in gone])
        return sum(mapping.size for mapping in gone)

    def close_heap(self, site: int) -> list[tuple[int, int]]:
        """Close the heap. It waits for a running trim, which uses one of the heap's events."""
        with self._change():
            return self._heap.close(site)

    def unmap_except(self, held: Sequence[tuple[int, int]]) -> None:
        """Once the heap is closed, unmap all that does not lie under one of these spans."""
        with self._change():
            self.space.discard(self.space.outside(held))
