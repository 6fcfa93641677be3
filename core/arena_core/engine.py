"""An arena's heap, its segments, and stream-ordered access to its blocks.

The client runs an engine in lease mode, and the broker runs one for each rpc arena.
"""

from __future__ import annotations

import gc
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from arena_core._native import FRAMEWORK, HeapOptions
from arena_core.access import Access
from arena_core.devices.base import EVERY_STREAM, Device
from arena_core.errors import ArenaError, CaptureError, OutOfMemoryError
from arena_core.policy import Policy
from arena_core.records import BlockInfo, Corruption, Leak
from arena_core.segments import Segments, SegmentSource
from arena_core.sizes import format_size
from arena_core.spans import Span

TOP_HOLDERS = 5


def holder_by_lifetime(block: BlockInfo) -> str:
    """Name the group that a live block counts towards in an out-of-memory error."""
    if block.framework:
        return "framework tensors"
    if block.persistent:
        return "persistent blocks"
    if block.depth < 0:
        return "blocks outside any scope"
    return f"scope {block.scope!r}" if block.scope else f"the scope at depth {block.depth}"


def top_holders(
    blocks: Iterable[BlockInfo], name_holder: Callable[[BlockInfo], str]
) -> list[tuple[str, int]]:
    groups: Counter[str] = Counter()
    for block in blocks:
        groups[name_holder(block)] += block.size
    return groups.most_common(TOP_HOLDERS)


def format_holders(holders: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in holders)


class TurnTaker(Protocol):
    """Queues for room, where the arena takes turns with others."""

    def admit(self, size: int) -> bool:
        """Before growth for a block, wait for the turn if need be. False if none is taken."""

    def wait_for(self, nbytes: int) -> None:
        """Wait until this much more can be leased in the turn, or raise OutOfMemoryError."""


class Engine:
    def __init__(
        self,
        device: Device,
        source: SegmentSource,
        policy: Policy,
        name_holder: Callable[[BlockInfo], str] = holder_by_lifetime,
    ) -> None:
        self.device = device
        self.policy = policy
        self.stream = device.new_stream()
        poison, quarantine, seed = bool(policy.word), policy.quarantine_bytes, secrets.randbits(31)
        options = HeapOptions(self.stream.handle, poison, policy.debug, quarantine, seed)
        self.heap, self._dispose = device.new_heap(options, policy)
        self.segments = Segments(self.heap, device, source)
        self.access = Access(self.heap, device)
        self.access.streams.note(self.stream)
        # Takes over the unmapping at a close, and says whether the engine was paused.
        self.close_pause: Callable[[Sequence[Span]], bool] | None = None
        self.turns: TurnTaker | None = None
        self._source = source
        self._name_holder = name_holder

    def alloc(
        self,
        size: int,
        stream: int,
        scope: int,
        site: int,
        flags: int,
        *,
        private: bool = False,
        collect_garbage: bool = True,
    ) -> tuple[int, int]:
        """Allocate, growing if need be, and return the block's id and address."""
        if flags & FRAMEWORK and self.device.queues_work:
            self.add_framework_stream(stream)
            if (placed := self.heap.alloc(size, stream, scope, site, flags, private))[0]:
                return placed
            self._grow_head(size, stream)
        attempts = self._attempts(size, stream, private, collect_garbage)
        while not (placed := self.heap.alloc(size, stream, scope, site, flags, private))[0]:
            next(attempts)
        return placed

    def make_room(self, size: int, stream: int, private: bool, collect_garbage: bool) -> None:
        """Grow until a block fits, for a native caller that then tries again."""
        if self.device.queues_work:
            if self.add_framework_stream(stream):
                return
            self._grow_head(size, stream)
        attempts = self._attempts(size, stream, private, collect_garbage)
        while not self.heap.ranges.prepare(size, stream, private):
            next(attempts)

    def _grow_head(self, size: int, stream: int) -> None:
        self._admit(size)
        self.segments.grow_head(size, stream)

    def _admit(self, size: int) -> bool:
        self.segments.require_running()
        turns = self.turns
        return turns is not None and size <= self._source.limit and turns.admit(size)

    def add_framework_stream(self, stream: int) -> bool:
        """Let a framework allocate on a CUDA stream. False if it could already."""
        kept_alive = self.access.streams.lasting(stream) == stream
        return self.heap.ranges.add_framework_stream(stream, kept_alive)

    def reserve(self, size: int, *, private: bool = False, collect_garbage: bool = True) -> None:
        """Grow until a block fits, and stop the broker from asking for that room back."""
        attempts = self._attempts(size, self.stream.handle, private, collect_garbage)
        while size and not self.segments.protect(size, self.stream.handle, private):
            next(attempts)

    def trim(self, enough: int = 0, *, spare_reserved: bool = False) -> int:
        """Give back ``enough`` bytes of idle segments, or all, and return the bytes given."""
        trimmed = self.segments.trim(enough, spare_reserved=spare_reserved)
        if self.policy.debug and not 0 < enough <= trimmed:
            self.heap.ranges.empty_quarantine()
            missing = enough and enough - trimmed
            trimmed += self.segments.trim(missing, spare_reserved=spare_reserved)
        return trimmed

    def _attempts(
        self, size: int, stream: int, private: bool, collect_garbage: bool
    ) -> Iterator[None]:
        """At each step, try to grow or apply one more remedy. Raise when no remedy is left."""
        remedies: list[Callable[[], object]] = [self.heap.ranges.empty_quarantine]
        if not self.heap.capturing(EVERY_STREAM):  # a wait, or a finalizer, could break the capture
            if self.heap.ranges.drain_helps(stream):
                remedies[:0] = [self.segments.drain]
            remedies.append(self._await_streams)
            if collect_garbage:
                remedies += [gc.collect, self.segments.drain, self.heap.ranges.empty_quarantine]
            remedies.append(lambda: self.segments.trim(spare_reserved=True))
        # Other clients are asked only once the quarantine and other streams' free memory are
        # spent, and then once more at the end.
        ask_others = not (self.policy.debug or self.heap.ranges.drain_helps(stream))
        use_gaps = may_give_up = may_wait = True
        # In a turn, a wait can get another job refused, so it comes after every remedy.
        in_turn = self._admit(size)
        while True:
            if not self.heap.usable:
                raise ArenaError("the arena is closed")
            try:
                wait = ask_others and not in_turn
                self.segments.grow(size, stream, private, wait, use_gaps, in_pieces=in_turn)
                may_wait = True
            except OutOfMemoryError as refusal:
                if self.heap.ranges.footprint(size) > self._source.limit:
                    raise self._refused(size, refusal) from None
                if remedies:
                    remedies.pop(0)()
                    ask_others = not remedies
                elif may_give_up and self._give_up_reserved(size, refusal):
                    may_give_up = False
                elif use_gaps and self.segments.has_gaps(private):
                    # The free end of the highest segment may lack less than any gap does.
                    use_gaps = ask_others = False
                    self.segments.trim(spare_reserved=True)
                elif in_turn and may_wait and not refusal.over_quota:
                    may_wait = False
                    self._wait_in_turn(size, refusal)
                else:
                    raise self._refused(size, refusal) from None
                self.heap.ranges.hide_gaps()  # the block may fit in memory that is still mapped
            yield

    def _wait_in_turn(self, size: int, refusal: OutOfMemoryError) -> None:
        try:
            if turns := self.turns:
                turns.wait_for(refusal.requested)
        except OutOfMemoryError as error:
            raise self._refused(size, error) from None

    def _await_streams(self) -> None:
        self.device.synchronize(self.heap.ranges.awaited_streams(), check=False)

    def _give_up_reserved(self, size: int, refusal: OutOfMemoryError) -> bool:
        """Give back idle segments that reserve() took, if the block could then fit the quota."""
        could_fit = self.heap.reports.counters()["live_bytes"] + size <= self._source.limit
        return refusal.over_quota and could_fit and self.segments.trim() > 0

    def _refused(self, size: int, refusal: OutOfMemoryError) -> OutOfMemoryError:
        counters = self.heap.reports.counters()
        own = top_holders(self.live_blocks(), self._name_holder)
        listed = format_holders(own)
        return type(refusal)(
            f"cannot allocate {format_size(size)}: {refusal}. This arena has "
            f"{format_size(counters['live_bytes'])} live{f' ({listed})' if own else ''}, and its "
            f"largest free block is {format_size(counters['largest_free_bytes'])}",
            requested=size,
            used=refusal.used,
            limit=refusal.limit,
            over_quota=refusal.over_quota,
            largest_free=counters["largest_free_bytes"],
            holders=own if refusal.over_quota else refusal.holders,
        )

    def live_blocks(self, after: int = 0) -> Iterator[BlockInfo]:
        """Yield the live blocks a few at a time, so that a million hold up no other thread."""
        while blocks := self.heap.reports.live_blocks_after(after, 256):
            yield from blocks
            after = blocks[-1].id

    def corruptions(self) -> list[Corruption]:
        """Wait for the queued checks, unless a capture forbids it, and return the new results."""
        queued, streams = self.heap.checks.queued()
        if not self.heap.usable or any(map(self.heap.capturing, streams)):
            return self.heap.checks.harvest(0)
        if streams:
            self.device.synchronize(streams)
        return self.heap.checks.harvest(queued)

    def leaks(self) -> list[Leak]:
        return self.heap.checks.leaks()

    def check(self, site: int) -> None:
        """Verify all poison and every guard. ``corruptions`` then has what was found."""
        if not self.policy.debug:
            raise ArenaError("check() needs debug mode: connect with debug=True")
        self.segments.require_running()
        if self.heap.capturing(self.stream.handle):
            raise CaptureError("memory cannot be checked during a capture")
        self.segments.drain()
        self.device.synchronize(None)
        self.heap.checks.verify_all(site)

    def raise_deferred(self) -> None:
        self.device.raise_deferred(self.heap)

    def mapped(self) -> list[int]:
        return list(self.segments.space.mappings)

    def close(self, site: int = 0) -> None:
        """End every block, and unmap all that no raw view or framework still holds."""
        streams = [self.stream.handle, *self.heap.known_streams()]
        await_streams(self.device, streams)  # queued host work may still need its storages
        held = self.segments.close_heap(site)
        await_streams(self.device, streams)  # that work's frees may have queued fills
        if self.close_pause and self.close_pause(held):
            held = []
        self.segments.unmap_except(held)
        self._dispose()

    def finish(self) -> None:
        """Unmap the rest, after close, once the heap has no holders."""
        await_streams(self.device, [self.stream.handle, *self.heap.known_streams()])
        self.segments.unmap_except([])


def await_streams(device: Device, streams: list[int]) -> None:
    """Wait for streams before their memory is unmapped. A capture must end first."""
    try:
        while any(map(device.capturing, set(streams))):
            time.sleep(0.01)
    except ArenaError:  # the device has failed, so nothing is running
        return
    device.synchronize(streams, check=False)
