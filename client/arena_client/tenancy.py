"""An arena's life with its broker: notices, restarts, and letting go of memory.

One thread listens for each arena. Finalizers only wake it, since they may not block.
"""

from __future__ import annotations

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

_RECONNECT_MS = 100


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
    def close(self, site: int, step: int) -> object: ...
    def unmap(self) -> None: ...


class Tenancy:
    def __init__(self, session: Session, engine: AnyEngine, alarm: Alarm) -> None:
        self.session = session
        self.engine = engine
        self.alarm = alarm
        self.attachments: set[Attached] = set()
        self.closed = False
        self.on_close: list[Callable[[], None]] = []
        self.on_end: Callable[[], None] = lambda: None
        self._heap = engine.heap if isinstance(engine.heap, Heap) else None
        self._changing = threading.RLock()
        self._abandoned = self._ended = False
        if self._heap:
            self._heap.show_counters(session.page_address)
        self._listener = threading.Thread(target=self._listen, name="arena-listener", daemon=True)
        self._listener.start()

    def abandon(self) -> None:
        """Close soon. For a finalizer."""
        self._abandoned = True
        self.alarm.ring()

    def close(self, site: int = 0) -> None:
        with self._changing:
            if self.closed:
                return
            self.closed = True
            while self.on_close:
                self.on_close.pop()()
            before = self.engine.mapped()
            self.engine.close(site)
            self.session.forget(list(set(before) - set(self.engine.mapped())))
            for each in self.attachments.copy():
                each.close(site, 0)
            self.session.forget(self._unmap_idle_attachments())
            keep = [*self.engine.mapped(), *(each.segment_id for each in self.attachments)]
            if self.session.connected.is_set() and not self.session.lost:
                with contextlib.suppress(ArenaError):
                    self.session.call("CloseArena", pb.CloseArenaRequest(keep_segment_ids=keep))
            self._ended = not keep
        self.alarm.ring()
        if self._ended and threading.current_thread() is not self._listener:
            self._listener.join(self.session.timeout)

    def settle(self) -> None:
        """Give back the memory that finalizers have finished with."""
        with self._changing:
            done = self._unmap_idle_attachments()
            if self.closed and not self.engine.heap.holders() and (rest := self.engine.mapped()):
                self.engine.finish()
                done += rest
            self.session.give_back(done)
            self._ended = self.closed and not (self.attachments or self.engine.mapped())

    def _unmap_idle_attachments(self) -> list[int]:
        idle = [each for each in self.attachments.copy() if each.idle]
        for each in idle:
            self.attachments.remove(each)
            each.unmap()
        return [each.segment_id for each in idle]

    def _listen(self) -> None:
        while not self._ended:
            try:
                self._wait()
                if self._abandoned or self.session.lost:
                    self.close()
                self.settle()
            except Exception:
                _log.exception("an arena's listener met an error, and carries on")
        self.session.end()
        self.on_end()

    def _wait(self) -> None:
        notices = self.session.channel.notices if self.session.connected.is_set() else None
        poller = select.poll()
        alarms = [self.alarm.fd, *([self._heap.released_fd] if self._heap else [])]
        for fd in (*alarms, *([notices.fileno()] if notices else [])):
            poller.register(fd, select.POLLIN)
        reconnecting = not notices and not self.session.lost
        for fd, _ in poller.poll(_RECONNECT_MS if reconnecting else None):
            if fd in alarms:
                os.eventfd_read(fd)
            else:
                self._read_notices()
        if reconnecting and not self._ended:
            self._reconnect()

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
        with self._changing:  # a broker also ends the link when close() has finished with it
            session.connected.clear()
            session.channel.close()
            if self._ended:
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
        except (ArenaError, ValueError) as error:
            _log.debug("no broker has taken the arena yet: %s", error)
        if self.session.page is not page:
            self._heap.show_counters(self.session.page_address)
            page.close()
        if self.session.connected.is_set():
            if self.closed:
                held = [*self.session.leased, *(each for each, _ in self.session.attached)]
                self.session.call("CloseArena", pb.CloseArenaRequest(keep_segment_ids=held))
            _log.info("reconnected to the broker at %s", self.session.path)
