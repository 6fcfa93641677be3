"""An rpc arena: an engine in the broker, behind checks on all that a client can send."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from arena_broker import logs, wire
from arena_broker.errors import (
    DeadBlockError,
    NotFoundError,
    UnknownArenaError,
    check_count,
)
from arena_broker.hosted_source import HostedSource
from arena_broker.tasks import Tasks, in_thread, in_thread_or_here
from arena_core import _native
from arena_core.access import Extent
from arena_core.engine import Engine
from arena_core.errors import ArenaError, CaptureError, ScopeError, UseAfterFreeError
from arena_core.records import BlockInfo
from arena_core.sizes import parse_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

T = TypeVar("T")

_REMEMBERED_DEAD = 4096  # so many recent blocks keep their fate, for an error to name
_QUICK_BATCH = 4096  # a longer one leaves the event loop


class HostedArena:
    """The event loop uses it down to ``close``. The methods after that run inside ``call``."""

    def __init__(self, engine: Engine, source: HostedSource, tasks: Tasks) -> None:
        self.engine = engine
        self.heap = engine.heap
        self.source = source
        self._tasks = tasks
        self._turn = asyncio.Lock()
        self._stream = engine.stream.handle
        self._owned: set[int] = set()  # blocks whose owner reference the broker holds
        self._viewed: set[int] = set()
        self._buried: deque[int] = deque()
        self._depths: dict[int, int] = {}  # of open scopes
        self._captures: set[int] = set()
        self._queued = 0  # calls that have the turn or wait for it
        self._closing = False
        self._counters = self.heap.counters()
        self.last_reply = 0.0  # when a call last came back from a thread

    async def call(self, deferred: pb.Deferred, work: Callable[[], T], *, quick: bool = False) -> T:
        """Apply what the client deferred, then do work.

        ``quick`` work is mere bookkeeping unless poison is on, so it can stay on the event loop.
        """
        if quick and self.can_stay_on_loop(deferred):
            self.apply(deferred)
            return work()
        check_count(self._queued + 1, limits.QUEUED_CALLS, "calls at once in one arena")
        self._queued += 1
        try:
            return await self._tasks.finish(self._call_in_thread(deferred, work))
        finally:
            self.last_reply = time.monotonic()

    def trim_if_idle(self, nbytes: int) -> None:
        """Give way to another client. This is no call of the arena's own, and renews nothing."""

        async def trim() -> None:
            work = partial(self.engine.trim, nbytes, spare_reserved=True)
            with contextlib.suppress(ArenaError):  # as during a capture
                await self._call_in_thread(pb.Deferred(), work)

        if not self.busy:
            self._queued += 1
            self._tasks.start(trim())

    @property
    def busy(self) -> bool:
        return bool(self._queued) or self._closing

    def can_stay_on_loop(self, deferred: pb.Deferred, batch: int = 0) -> bool:
        small = deferred.ByteSize() + batch <= _QUICK_BATCH
        return small and not (self.engine.policy.word or self._queued or self._closing)

    @property
    def few_blocks(self) -> bool:
        """Whether reclaiming them all would still be quick."""
        return len(self._owned) <= _REMEMBERED_DEAD + _QUICK_BATCH

    def counters(self) -> dict[str, int]:
        """Return the latest figures, without waiting for a heap that is in a long fill."""
        if not self.busy:
            self._counters = self.heap.counters()
        return self._counters.copy()

    async def _call_in_thread(self, deferred: pb.Deferred, work: Callable[[], T]) -> T:
        def run() -> T:
            self.apply(deferred)
            try:
                return work()
            finally:
                self._counters = self.heap.counters()
                self._finish_device_work()

        try:
            async with self._turn:
                if self._closing:
                    raise UnknownArenaError("the arena is closed")
                return await in_thread(run)
        finally:
            self._queued -= 1

    def _finish_device_work(self) -> None:
        # The client's streams cannot wait for ours, so a reply must mean that the work is done.
        if self.engine.device.ordinal is not None:
            self.engine.stream.synchronize()
            self.engine.raise_deferred()

    async def close(self) -> None:
        def end() -> None:
            try:
                self.engine.close()
                self.engine.finish()
            except ArenaError as error:  # its segments must still go back
                logs.error("device_error", f"an arena did not close cleanly: {error}")
            self._counters = self.heap.counters()
            self.source.in_use.clear()

        self._closing = True  # calls that are still queued fail at once
        async with self._turn:
            if self.heap.usable:
                await in_thread_or_here(end)

    def apply(self, deferred: pb.Deferred) -> None:
        if not deferred.ByteSize():
            return
        for entries in (deferred.viewed, deferred.keeps, deferred.releases, deferred.unviewed):
            check_count(len(entries), limits.BATCH, "deferred entries")
        for block in deferred.viewed:
            if block not in self._viewed and self.heap.hold(block):
                self._viewed.add(block)
        for keep in deferred.keeps:
            with contextlib.suppress(ScopeError, UseAfterFreeError):
                self.heap.keep(keep.scope_id, keep.block_id)
        for release in deferred.releases:
            if not release.dropped:
                if self._free(release.block_id, release.site):
                    self._bury([release.block_id])
            elif release.block_id in self._owned:
                self._owned.remove(release.block_id)
                self.heap.drop(release.block_id, release.site)
        for block in self._viewed.intersection(deferred.unviewed):
            self._viewed.remove(block)
            self.heap.drop_view(block)

    def effects(self, dead: Sequence[int] = ()) -> pb.Effects | None:
        found = self.engine.corruptions() if self.engine.policy.debug else []
        if not (dead or found or self.source.has_changes):
            return None
        self._bury(dead)
        return pb.Effects(
            dead=dead,
            layout=self.source.take_changes(self.engine.supply.space),
            corruptions=map(wire.corruption, found),
        )

    def _bury(self, blocks: Iterable[int]) -> None:
        self._buried += blocks
        while len(self._buried) > _REMEMBERED_DEAD:
            if (block := self._buried.popleft()) in self._owned:
                self._owned.remove(block)
                self.heap.drop(block, 0)

    def alloc(
        self,
        request: pb.AllocRequest,
        response: pb.AllocResponse,
        *,
        grow: bool,
        abandoned: threading.Event | None = None,
    ) -> bool:
        """Add blocks to the response until it is complete, or until one needs growth."""
        sizes, ids, addresses = request.sizes, [], []
        if not response.block_ids:
            self._check_alloc(request)
        scope, site = request.scope_id, request.site
        flags = _native.PERSISTENT if request.persistent else 0
        alloc, stream = self.heap.alloc, self._stream
        try:
            for size in sizes[len(response.block_ids) :]:
                block, address = alloc(size, stream, scope, site, flags, False)
                if not block:
                    if not grow:
                        break
                    block, address = self.engine.alloc(
                        size, stream, scope, site, flags, collect_garbage=False
                    )
                ids.append(block)
                addresses.append(address)
            if abandoned and abandoned.is_set():
                raise ArenaError("the caller has given up, and would never learn of its blocks")
        except Exception:
            for block in (*response.block_ids, *ids):
                self._owned.discard(block)
                self.heap.drop(block, site)
            raise
        self._owned.update(ids)
        response.block_ids.extend(ids)
        response.addresses.extend(addresses)
        complete = len(response.block_ids) == len(sizes)
        if complete and (effects := self.effects()):
            response.effects.CopyFrom(effects)
        return complete

    def _check_alloc(self, request: pb.AllocRequest) -> None:
        count = len(request.sizes)
        check_count(count, limits.BATCH, "blocks in one call")
        if len(self._owned) + len(self._viewed) + count > limits.BLOCKS:
            check_count(len(self._owned | self._viewed) + count, limits.BLOCKS, "blocks")
        if (largest := max(request.sizes, default=0)) > _native.MAX_BLOCK_BYTES:
            parse_size(largest)  # raises
        if request.scope_id and request.scope_id not in self._depths:
            raise ScopeError("the scope is not open in this arena")

    def free(self, blocks: Sequence[int], site: int) -> pb.Effects | None:
        check_count(len(blocks), limits.BATCH, "blocks in one call")
        for block in blocks:
            self._require_issued(block)
        return self.effects([block for block in blocks if self._free(block, site)])

    def _free(self, block: int, site: int) -> bool:
        """Free a block, and say whether that is what ended it."""
        was_alive = self.heap.alive(block)
        return self.heap.free(block, site) and was_alive

    def _require_issued(self, block: int) -> None:
        if not self.heap.ever_issued(block):
            raise NotFoundError(f"block {block} was never allocated in this arena")

    def live(self, block_id: int) -> BlockInfo:
        self._require_issued(block_id)
        block = self.heap.info(block_id)
        if not block or block.fate != "live":
            raise DeadBlockError(block_id, block)
        return block

    def extent(self, given: pb.Extent) -> Extent:
        size = self.live(given.block_id).size
        length = given.length if given.HasField("length") else max(size - given.offset, 0)
        if given.offset + length > size:
            raise ValueError(
                f"{length} bytes at offset {given.offset} do not fit in a block of {size} bytes"
            )
        return Extent(given.block_id, given.offset, length)

    def unpin(self, block: int, site: int) -> pb.Effects | None:
        self.heap.unpin(self.live(block).id, site)
        return self.effects([] if self.heap.alive(block) else [block])

    @property
    def step(self) -> int:
        return self.heap.counters()["step"]

    def require_outside(self, scope: int, operation: str) -> None:
        if scope in self._depths:
            raise ScopeError(f"{operation} cannot be called inside a scope")

    def enter_scope(self, request: pb.EnterScopeRequest) -> int:
        name = limits.check_name(request.name, "a scope's name")
        if request.parent_id and request.parent_id not in self._depths:
            raise ScopeError("the parent scope is not open in this arena")
        depth = self._depths.get(request.parent_id, 0) + 1
        if depth > limits.SCOPE_DEPTH:
            raise ScopeError(f"scopes nest at most {limits.SCOPE_DEPTH} deep")
        check_count(len(self._depths) + 1, limits.OPEN_SCOPES, "open scopes")
        scope = self.heap.enter_scope(request.parent_id, name, request.step, False)
        self._depths[scope] = depth
        return scope

    def exit_scope(self, request: pb.ExitScopeRequest) -> pb.Effects | None:
        check_count(len(request.keep), limits.BATCH, "blocks in one call")
        for block in [self.live(each) for each in request.keep]:
            self.heap.keep(request.scope_id, block.id)
        dead = self.heap.exit_scope(request.scope_id, request.failed, request.site, True)
        del self._depths[request.scope_id]
        return self.effects(dead)

    def begin_capture(self) -> int:
        check_count(len(self._captures) + 1, limits.CAPTURES, "unreleased captures")
        capture = self.heap.begin_capture()
        self._captures.add(capture)
        return capture

    def release_capture(self, capture: int) -> None:
        if capture not in self._captures:
            raise CaptureError(f"this arena has no capture {capture} to release")
        self.heap.release_capture(capture)
        self._captures.remove(capture)
