"""Each arena's background thread.

It answers the broker's requests for idle memory, notices when the broker goes away, and does the
work that finalizers leave to it, since they may not block.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import select
import threading
from abc import ABC, abstractmethod
from typing import Protocol

from arena_client.lifecycle import Event, Link, Phase
from arena_client.runtime.resources import Resources
from arena_core.errors import ArenaError
from arena_proto import limits, link_pb2

_log = logging.getLogger("arena")

_RETRY_MS = 100
_PARK_SECONDS = 2.0


class Cache(Protocol):
    """Another allocator's memory, which the arena's account counts."""

    def settle(self) -> None:
        """Stop counting what the allocator has released."""

    def trim(self) -> None:
        """Have it release its idle memory."""


class Listener(ABC):
    def __init__(self, resources: Resources, *more_alarms: int) -> None:
        self.resources = resources
        self.caches: list[Cache] = []
        self.thread = threading.Thread(target=self._listen, name="arena-listener", daemon=True)
        self._session = resources.session
        self._life = resources.session.life
        self._alarms = (resources.alarm.fd, *more_alarms)
        self._awake = threading.Lock()
        self._parked = self._dropped = False

    @abstractmethod
    def _broker_gone(self, message: str) -> None:
        """Lose the arena, unless it can wait for another broker."""

    def _reconnect(self) -> None:  # noqa: B027
        """Try once to carry the arena over to a new broker."""

    def _tidy(self) -> int | None:
        """Do any periodic work that is due, and return the milliseconds until more is."""
        return None

    def start(self) -> None:
        atexit.register(self._park)
        self.thread.start()

    def close(self, site: int) -> None:
        """Close the arena on the caller's thread, and wait for the listener if nothing is left."""
        try:
            self.resources.close(site)
        finally:
            self.resources.alarm.ring()
        can_finish = not self._parked and threading.current_thread() is not self.thread
        if can_finish and self.resources.released:
            self.thread.join(self._session.timeout)

    def close_soon(self) -> None:
        """Have the listener close the arena. It does not block, so a finalizer may call it."""
        self._dropped = self._life.apply(Event.DROP)
        self.resources.alarm.ring()

    def _park(self) -> None:
        """At exit, keep the listener asleep. Python would end it in the middle of native code."""
        if not self._life.inherited:
            self._parked = True
            if self._dropped:  # run debug mode's final check, or wait if the listener has begun it
                self.resources.close()
            self._awake.acquire(timeout=_PARK_SECONDS)

    def _listen(self) -> None:
        next_tidy: int | None = 0
        while self._life.phase is not Phase.ENDED:
            ready = self._wait(next_tidy)
            with self._awake:
                try:
                    self._handle(ready)
                    next_tidy = self._tidy()
                except Exception:
                    _log.exception("an arena's listener met an error, and carries on")
                if self.resources.released:
                    self._session.end()
                    self.resources.on_end()
        atexit.unregister(self._park)

    def _wait(self, longest_ms: int | None) -> list[int]:
        notices = self._session.channel.notices if self._life.connected else None
        poller = select.poll()
        for fd in (*self._alarms, *([notices.fileno()] if notices else [])):
            poller.register(fd, select.POLLIN)
        reconnecting = self._life.link is Link.RECONNECTING
        again = reconnecting or any(each.idle for each in self.resources.attachments.copy())
        return [fd for fd, _ in poller.poll(_RETRY_MS if again else longest_ms)]

    def _handle(self, ready: list[int]) -> None:
        resources = self.resources
        for fd in ready:
            if fd in self._alarms:
                os.eventfd_read(fd)
            else:
                self._read_notices()
        if self._life.link is Link.RECONNECTING and not resources.released:
            self._reconnect()
        if self._life.lost or not self._life.open:
            resources.close()
        resources.release_unused()
        if not resources.released:
            for cache in self.caches:
                cache.settle()
            self._session.reconcile()
            self._session.claims.attend()

    def _read_notices(self) -> None:
        notices, wanted = self._session.channel.notices, 0
        assert notices
        notices.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while packet := notices.recv(limits.PACKET_BYTES):
                notice = link_pb2.Notice.FromString(packet)
                wanted = notice.trim_bytes or wanted  # the latest counts
                self._session.claims.hear(notice)
            self._life.apply(Event.DISCONNECT)
            self._session.channel.close()
            if not self.resources.released:  # a broker ends the link once the arena holds nothing
                self._broker_gone(f"the broker at {self._session.path} has gone away")
            return
        if wanted and self._life.open:
            for cache in self.caches:
                cache.trim()
            with contextlib.suppress(ArenaError):
                self.resources.engine.trim(wanted, spare_reserved=True)
