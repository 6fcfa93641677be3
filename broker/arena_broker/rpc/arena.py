"""Runs an rpc arena's calls one at a time: quick ones on the event loop, the rest on a thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from arena_broker import logs
from arena_broker.errors import UnknownArenaError, check_count
from arena_broker.rpc.operations import Operations
from arena_broker.rpc.segments import LedgerSource
from arena_broker.tasks import Clock, Tasks, in_thread, in_thread_or_here
from arena_core.engine import Engine
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb
from arena_proto import limits

T = TypeVar("T")

_MOST_ON_LOOP = 4096  # a call that touches more blocks than this runs on a thread
_NOTHING_DEFERRED = pb.Deferred()


class RpcArena:
    def __init__(
        self, engine: Engine, source: LedgerSource, tasks: Tasks, clock: Clock, *, paged: bool
    ) -> None:
        self.engine = engine
        self.source = source
        self.operations = Operations(engine, source, paged=paged)
        self.last_reply = 0.0  # when a call last came back from a thread
        self._tasks = tasks
        self._clock = clock
        self._lock = asyncio.Lock()
        self._queued = 0  # calls that hold the lock or wait for it
        self._closing = False
        self._counters = engine.heap.reports.counters()

    @property
    def busy(self) -> bool:
        return bool(self._queued) or self._closing

    def can_stay_on_loop(self, cost: float) -> bool:
        # With poison on, any call may have memory to fill.
        return cost <= _MOST_ON_LOOP and not (self.engine.policy.word or self.busy)

    async def call(self, work: Callable[[], T], request: object = None, cost: float = 0) -> T:
        """Apply the changes that the client deferred to this request, and then do the work.

        ``cost`` is how many blocks the work may touch, or infinity if it may wait for something.
        """
        deferred = getattr(request, "deferred", _NOTHING_DEFERRED)
        if self.can_stay_on_loop(deferred.ByteSize() + cost):
            self.operations.apply(deferred)
            return work()
        check_count(self._queued + 1, limits.QUEUED_CALLS, "calls at once in one arena")
        self._queued += 1
        try:
            return await self._tasks.finish(self._call_in_thread(work, deferred))
        finally:
            self.last_reply = self._clock()

    def trim_if_idle(self, nbytes: int) -> None:
        """Give idle segments back for another client. This does not renew the time to live."""

        async def trim() -> None:
            work = partial(self.engine.trim, nbytes, spare_reserved=True)
            with contextlib.suppress(ArenaError):  # trimming is refused during a capture
                await self._call_in_thread(work, _NOTHING_DEFERRED)

        if not self.busy:
            self._queued += 1
            self._tasks.start(trim())

    def counters(self) -> dict[str, int]:
        """Return the latest figures, without waiting for a heap that is in a long fill."""
        if not self.busy:
            self._counters = self.engine.heap.reports.counters()
        return self._counters.copy()

    async def _call_in_thread(self, work: Callable[[], T], deferred: pb.Deferred) -> T:
        def run() -> T:
            self.operations.apply(deferred)
            try:
                return work()
            finally:
                self._counters = self.engine.heap.reports.counters()
                # The client's streams cannot wait for ours, so the work must end before the reply.
                if self.engine.device.queues_work:
                    self.engine.stream.synchronize()
                    self.engine.raise_deferred()

        try:
            async with self._lock:
                if self._closing:
                    raise UnknownArenaError("the arena is closed")
                return await in_thread(run)
        finally:
            self._queued -= 1

    async def close(self) -> None:
        def end() -> None:
            try:
                self.engine.close()
                self.engine.finish()
            except ArenaError as error:  # its segments must still be released
                logs.error("device_error", f"an arena did not close cleanly: {error}")
            self._counters = self.engine.heap.reports.counters()
            self.source.in_use.clear()

        self._closing = True  # calls that are still queued fail at once
        async with self._lock:
            if self.engine.heap.usable:
                await in_thread_or_here(end)
