"""Host streams: each runs its callables in order on a worker thread.

Every launch takes a ticket from one counter. A wait is for the tickets before its own, so work
that reads a storage from inside a stream never waits for itself or for anything queued later.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from arena_core import _native
from arena_core.devices.base import Stream
from arena_core.errors import ArenaError
from arena_core.interrupts import uninterrupted

_IDLE_SECONDS = 1.0  # a worker with nothing to do leaves, and the next launch starts another


class Scheduler:
    """All of a process's host streams."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        # Taken directly, since a signal can interrupt a Condition's own __enter__ with it held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.tickets = itertools.count(1)
        self.running = threading.local()
        self.streams: weakref.WeakValueDictionary[int, HostStream] = weakref.WeakValueDictionary()
        self.after_work: set[Callable[[], None]] = set()

    def wait(self, handles: Iterable[int] | None) -> list[HostStream]:
        """Wait for the earlier work of these streams, or of all, and return them."""
        with self.lock:
            found = self.streams.values() if handles is None else map(self.streams.get, handles)
            streams = [stream for stream in found if stream]
            ticket = getattr(self.running, "ticket", 0) or next(self.tickets)
            self.changed.wait_for(lambda: all(each.done_before(ticket) for each in streams))
        return streams


class HostStream(Stream):
    def __init__(self, scheduler: Scheduler) -> None:
        self.handle = _native.acquire_host_stream()
        self.scheduler = scheduler
        self.failure: BaseException | None = None
        self._tickets: deque[int] = deque()  # of the running work and the queued
        self._work: deque[Callable[[], object]] = deque()
        self._has_worker = False
        weakref.finalize(self, _native.recycle_host_stream, self.handle).atexit = False
        with scheduler.lock:
            scheduler.streams[self.handle] = self

    @uninterrupted
    def launch(self, work: Callable[..., object], /, *args: object) -> None:
        """Queue ``work(*args)``.

        If it raises, reads and writes that depend on this stream fail until ``synchronize()``
        has reported the failure. Later work still runs.
        """
        if not callable(work):
            raise TypeError(f"launch() takes a callable, not {type(work).__name__}")
        self._require_own_process()
        with self.scheduler.lock:
            if not self._has_worker:
                threading.Thread(target=self._serve, name="arena-stream", daemon=True).start()
                self._has_worker = True
            self._tickets.append(next(self.scheduler.tickets))
            self._work.append(partial(work, *args))
            _native.host_work_submitted(self.handle)
            self.scheduler.changed.notify_all()

    @uninterrupted
    def synchronize(self) -> None:
        self._require_own_process()
        self.scheduler.wait([self.handle])
        try:
            self.raise_failure()
        finally:
            self.failure = None

    def raise_failure(self) -> None:
        if failure := self.failure:
            raise ArenaError(f"work on a host stream failed: {failure!r}") from failure

    def done_before(self, ticket: float) -> bool:
        return not self._tickets or self._tickets[0] >= ticket

    def _require_own_process(self) -> None:
        if os.getpid() != self.scheduler.pid:
            raise ArenaError("this stream belongs to the parent process; a fork does not copy it")

    def _serve(self) -> None:
        scheduler = self.scheduler
        while True:
            with scheduler.lock:
                if not scheduler.changed.wait_for(lambda: self._work, _IDLE_SECONDS):
                    self._has_worker = False
                    return
                scheduler.running.ticket = self._tickets[0]
            try:
                self._work.popleft()()
            except BaseException as error:
                self.failure = self.failure or error
            _native.host_work_completed(self.handle)
            # Blocks that waited for this work are poisoned before any waiter goes on.
            for collect in scheduler.after_work.copy():
                collect()
            with scheduler.lock:
                self._tickets.popleft()
                scheduler.changed.notify_all()

    def __repr__(self) -> str:
        return f"<host stream {self.handle:#x}>"
