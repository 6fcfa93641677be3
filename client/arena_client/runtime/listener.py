"""An arena's life with its broker: notices, restarts, and letting go of memory.

One thread listens for each arena. Finalizers only wake it, since they may not block.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import select
import threading
from collections.abc import Callable
from typing import Protocol

from arena_client.interfaces import AnyEngine
from arena_client.transport.session import Session
from arena_core._native import Heap
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb
from arena_proto import limits, link_pb2

_log = logging.getLogger("arena")

_RETRY_MS = 100
_PARK_SECONDS = 2.0


class Alarm:
    """Wakes the listener. It may be rung from anywhere, for as long as it exists."""

    def __init__(self) -> None:
        self._file = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+b", buffering=0)  # noqa: SIM115
        self.fd = self._file.fileno()

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def __del__(self) -> None:
        self._file.close()


class Attached(Protocol):
    segment_id: int

    @property
    def idle(self) -> bool: ...
    def captured(self) -> bool: ...
    def close(self, site: int, step: int) -> object: ...
    def unmap(self) -> None: ...


class Tenancy:
    def __init__(self, session: Session, engine: AnyEngine, alarm: Alarm) -> None:
        self.session = session
        self.engine = engine
        self.alarm = alarm
        self.attachments: set[Attached] = set()
        self.closed = False  # closing has begun; the listener finishes one that is interrupted
        self.on_close: list[Callable[[], None]] = []
        self.on_end: Callable[[], None] = lambda: None
        self._heap = engine.heap if isinstance(engine.heap, Heap) else None
        self._changing = threading.RLock()
        self._working = threading.Lock()  # held by the listener whenever it is awake
        self._abandoned = self._shutting = self._shut = self._parked = False
        session.wake, session.mapped = alarm.ring, engine.mapped
        if self._heap:
            self._heap.show_counters(session.page_address)
        self._listener = threading.Thread(target=self._listen, name="arena-listener", daemon=True)
        atexit.register(self._park)
        self._listener.start()

    def abandon(self) -> None:
        """Close soon. For a finalizer."""
        self._abandoned = True
        self.alarm.ring()

    def close(self, site: int = 0) -> None:
        try:
            self._close(site)
        finally:
            self.alarm.ring()
        if self._ended and not self._parked and threading.current_thread() is not self._listener:
            self._listener.join(self.session.timeout)

    def _close(self, site: int) -> None:
        with self._changing:
            if self._shut or self._shutting:
                return
            try:
                self.closed = self._shutting = True
                while self.on_close:
                    self.on_close.pop()()
                self._unmap_all_unused(site)
                self._shut = True
            finally:
                self._shutting = False
            self._report_close()

    def _unmap_all_unused(self, site: int) -> None:
        before = self.engine.mapped()
        try:
            if self.engine.heap.usable:  # closing it twice would unmap what raw views hold
                self.engine.close(site)
        finally:
            self.session.holdings.forget(set(before) - set(self.engine.mapped()))
        for each in self.attachments.copy():
            each.close(site, 0)
        self.session.holdings.forget(self._unmap_idle_attachments())

    def _report_close(self) -> None:
        session = self.session
        if session.connected.is_set() and not session.lost:
            # What another thread is mapping or writing to is kept too, until it lets go.
            keep = session.holdings.ids() + ([] if self._heap else self.engine.mapped())
            with contextlib.suppress(ArenaError):
                session.call("CloseArena", pb.CloseArenaRequest(keep_segment_ids=keep))

    @property
    def _ended(self) -> bool:
        holding = self.attachments or self.session.holdings.ids()
        return self._shut and not (holding or self.engine.mapped())

    def settle(self) -> None:
        """Give back the memory that finalizers have finished with."""
        with self._changing:
            done = self._unmap_idle_attachments()
            if self._shut and not self.engine.heap.holders() and (rest := self.engine.mapped()):
                self.engine.finish()
                done += rest
            self.session.give_back(done)

    def _unmap_idle_attachments(self) -> list[int]:
        unmapped: list[int] = []
        for each in self.attachments.copy():
            # A finalizer may have got here first. A capture is not waited for: its own thread
            # may be the one that asks.
            if each.idle and each in self.attachments and not each.captured():
                self.attachments.discard(each)
                try:
                    each.unmap()
                except BaseException:
                    self.attachments.add(each)
                    self.session.give_back(unmapped)
                    raise
                unmapped.append(each.segment_id)
        return unmapped

    # The listener.

    def _park(self) -> None:
        """At exit, keep the listener asleep. Python would end it in the middle of native code."""
        if not self.session.inherited:
            self._parked = True
            if self._abandoned:
                self._close(0)  # debug mode may still have something to say
            self._working.acquire(timeout=_PARK_SECONDS)

    def _listen(self) -> None:
        ended = False
        while not ended:
            ready = self._wait()
            with self._working:
                try:
                    self._attend(ready)
                except Exception:
                    _log.exception("an arena's listener met an error, and carries on")
                if ended := self._ended:
                    self.session.end()
                    self.on_end()
        atexit.unregister(self._park)

    @property
    def _alarms(self) -> list[int]:
        return [self.alarm.fd, *([self._heap.released_fd] if self._heap else [])]

    def _wait(self) -> list[int]:
        notices = self.session.channel.notices if self.session.connected.is_set() else None
        poller = select.poll()
        for fd in (*self._alarms, *([notices.fileno()] if notices else [])):
            poller.register(fd, select.POLLIN)
        reconnecting = not notices and not self.session.lost
        again = reconnecting or any(each.idle for each in self.attachments.copy())
        return [fd for fd, _ in poller.poll(_RETRY_MS if again else None)]

    def _attend(self, ready: list[int]) -> None:
        session = self.session
        for fd in ready:
            if fd in self._alarms:
                os.eventfd_read(fd)
            else:
                self._read_notices()
        if not (session.connected.is_set() or session.lost or self._ended):
            self._reconnect()
        if self._abandoned or self.closed or session.lost:
            self._close(0)
        self.settle()
        if not self._ended:
            session.square_up()

    def _read_notices(self) -> None:
        notices, wanted = self.session.channel.notices, 0
        assert notices
        notices.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while packet := notices.recv(limits.PACKET_BYTES):
                wanted = link_pb2.Notice.FromString(packet).trim_bytes  # the latest counts
            self._broker_gone()
            return
        if wanted and not self.closed:
            with contextlib.suppress(ArenaError):
                self.engine.trim(wanted, spare_reserved=True)

    def _broker_gone(self) -> None:
        session = self.session
        session.connected.clear()
        session.channel.close()
        if self._ended:  # a broker also ends the link when a closed arena holds nothing
            return
        gone = f"the broker at {session.path} has gone away"
        if not self._heap:
            session.lost = session.lost or f"{gone}, and this rpc arena with it"
        elif session.terms.handles != pb.HANDLE_KIND_FD:
            session.lost = f"{gone}, and memory shared by IPC handle does not outlive it"
        elif not self.closed:
            _log.warning("%s; this arena carries on within the memory that it holds", gone)

    def _reconnect(self) -> None:
        assert self._heap
        page = self.session.page  # the heap writes to it until it is shown the next
        try:
            self.session.resume()
        except (ArenaError, OSError, ValueError) as error:
            _log.debug("no broker has taken the arena yet: %s", error)
        if self.session.page is not page:
            self._heap.show_counters(self.session.page_address)
            page.close()
        if self.session.connected.is_set():
            if self._shut:
                self._report_close()
            _log.info("reconnected to the broker at %s", self.session.path)
