"""Keeps a heap supplied with segments, and takes idle ones away again."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from arena_core._native import Heap
from arena_core.address_space import AddressSpace, Mapping
from arena_core.devices.base import EVERY_STREAM, Device, Segment
from arena_core.errors import ArenaError, OutOfMemoryError, PausedError
from arena_core.growth import Growth, Plan, Scarcity
from arena_core.sizes import MIB, round_up
from arena_core.spans import Span

_HEAD = 32 * MIB
_PIECES = 64  # in the whole quota
_EVERYTHING = 1 << 62


class SegmentSource(Protocol):
    limit: int  # the most that the arena may hold
    merges: bool  # whether its segments can be mapped side by side
    scarcity: Scarcity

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
        self._growth = Growth(
            heap.ranges, self.space, device.granularity, source.limit, source.scarcity
        )
        self._piece = round_up(max(source.limit // _PIECES, 1), max(2 * MIB, device.granularity))
        self._protected: set[Span] = set()  # the segments that reserve() took
        self._vacated: set[int] = set()  # segments that a pause has yet to give back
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

    def grow(
        self,
        size: int,
        stream: int,
        private: bool,
        wait: bool,
        use_gaps: bool,
        in_pieces: bool = False,
    ) -> None:
        """Add a segment that a block lacks. A block that spans several gaps needs several calls.

        So does a large block with ``in_pieces``. A small block that later survives in its place
        then keeps only one piece from being trimmed.
        """
        with self._growing:
            if self._heap.ranges.drain_due():
                self.drain()
            if plan := self._plan(size, stream, private, use_gaps):
                if in_pieces and plan.region and plan.least > self._piece:
                    plan = plan._replace(least=self._piece, wanted=self._piece)
                self._lease(plan, stream, private, wait)

    def grow_head(self, size: int, stream: int) -> None:
        """Lease the start of a large block's room as a separate segment, if no wait is needed.

        Once the block is freed, small ones are placed at its start. They then stop only this
        small segment from being trimmed, and not all of the block's room.
        """
        if size < 8 * _HEAD or not self._source.merges:
            return
        with self._growing, contextlib.suppress(OutOfMemoryError):
            plan = self._plan(size, stream, False, True)
            if plan and _HEAD < plan.least <= self._source.limit:
                self._lease(plan._replace(least=_HEAD, wanted=_HEAD), stream, False, False)

    def _plan(self, size: int, stream: int, private: bool, use_gaps: bool) -> Plan | None:
        ranges = self._heap.ranges
        self.require_running()
        if use_gaps and ranges.prepare(size, stream, private):
            return None
        with self._change() as interrupts:
            alone = interrupts or not (private or self._source.merges)
            if not (use_gaps := use_gaps and not alone and self._growth.show_gaps()):
                ranges.hide_gaps()
            if ranges.prepare(size, stream, private):
                return None
            if alone:
                return self._growth.plan_alone(size)
            if not (plan := self._growth.plan(size, stream, private, use_gaps)):
                ranges.hide_gaps()  # an interrupted trim can leave a gap that is still mapped
            return plan

    def _lease(self, plan: Plan, stream: int, private: bool, wait: bool) -> None:
        lease = self._source.lease(plan.least, plan.wanted, private=private, wait=wait)
        with lease as segment, self._change() as interrupts:
            if not self._heap.usable:
                raise ArenaError("the arena was closed while it was growing")
            self.require_running()  # a signal handler may have paused it during the lease
            alone = interrupts or bool(segment.ipc_handle)
            if alone:
                mapping = self.space.map_alone(segment)
            else:
                mapping = self.space.map(segment, *self._growth.place(plan, segment.size, private))
            self._heap.ranges.add(mapping.span, stream, mapping.private, not alone)

    def has_gaps(self, private: bool) -> bool:
        with self._mapping:
            return not self._changing and bool(self._growth.gaps(private))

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
            self.require_running()
            if not self._heap.capturing(stream):
                self._heap.ranges.drain()
            self._heap.captures.expect(capture, stream)

    def protect(self, size: int, stream: int, private: bool) -> bool:
        """Stop the broker from asking for a block's room back. False if there is no room."""
        with self._mapping:
            span = self._heap.ranges.prepare(size, stream, private)
            if span:
                self._protected.update(m.span for m in self.space.all() if m.overlaps(*span))
            return span is not None

    def trim(self, enough: int = 0, *, spare_reserved: bool = False) -> int:
        """Give back idle segments, the highest first, and return their bytes."""
        gone: list[Mapping] = []
        try:
            self._unmap_idle(gone, enough, spare_reserved)
        finally:  # unmapping waits for a GPU, so an interrupt may come out of it
            if ids := [m.segment_id for m in gone if m.segment_id not in self.space.mappings]:
                self._source.give_back(ids)
        return sum(mapping.size for mapping in gone)

    def _unmap_idle(self, gone: list[Mapping], enough: int, spare_reserved: bool) -> None:
        with self._change() as interrupts:
            if interrupts:
                return
            self._heap.ranges.drain()
            spared = self._protected if spare_reserved else set()
            for private in (False, True):
                mappings = {
                    mapping.span: mapping
                    for mapping in self.space.all()
                    if mapping.private == private and mapping.span not in spared
                }
                missing = (enough or _EVERYTHING) - sum(mapping.size for mapping in gone)
                if mappings and missing > 0:
                    spans = self._heap.ranges.withdraw(
                        sorted(mappings, reverse=True), private, missing
                    )
                    gone += (mappings[span] for span in spans)
            self._protected.difference_update(mapping.span for mapping in gone)
            try:
                self.space.discard(gone)
            finally:
                self.space.discard(m for m in gone if m.segment_id in self.space.mappings)
                if not all(mapping.region.spans for mapping in gone):
                    self._heap.ranges.hide_gaps()  # those of a released region must not stay
                    self._growth.show_gaps()

    def require_running(self) -> None:
        if self._heap.usable and self._heap.ranges.paused():
            raise PausedError

    @contextlib.contextmanager
    def open_change(self) -> Iterator[None]:
        """Keep the heap from being closed or trimmed through the block."""
        with self._change() as interrupts:
            if interrupts:
                raise ArenaError("an arena cannot be paused or resumed while it grows or trims")
            if not self._heap.usable:
                raise ArenaError("the arena is closed")
            yield

    def stop_growing(self) -> None:
        """Pause the heap, once no thread is leasing a segment for it."""
        with self._growing, self.open_change():
            self._heap.ranges.drain()
            self._heap.ranges.pause()

    def vacate_all(self) -> None:
        """Give back every segment of a paused heap, and keep their addresses.

        If it is interrupted, calling it again finishes the work.
        """
        with self._change():
            for mapping in self.space.all():
                self._vacated.add(mapping.segment_id)
                self.space.vacate(mapping)
            gone = list(self._vacated)
        self._source.give_back(gone)
        self._vacated.difference_update(gone)

    def lease_again(self, vacated: Mapping) -> None:
        lease = self._source.lease(vacated.size, vacated.size, private=vacated.private, wait=True)
        with lease as segment, self.open_change():
            self.space.refill(vacated, segment)

    def close_heap(self, site: int) -> list[tuple[int, int]]:
        """Close the heap. It waits for a running trim, which uses one of the heap's events."""
        with self._change():
            return self._heap.close(site)

    def unmap_except(self, held: Sequence[Span]) -> None:
        """Once the heap is closed, unmap all that does not lie under one of these spans."""
        with self._change():
            self.space.discard(self.space.outside(held))
