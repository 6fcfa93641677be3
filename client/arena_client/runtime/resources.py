"""The memory that an arena holds, and how it is given back when the arena closes."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Protocol

from arena_client.lifecycle import Event, Phase
from arena_client.runtime.protocols import AnyEngine
from arena_client.transport.session import Session
from arena_core.errors import ArenaError
from arena_core.pause import Pause
from arena_proto import arena_pb2 as pb


class Alarm:
    """Wakes the listener. Any thread or finalizer may ring it."""

    def __init__(self) -> None:
        self._file = open(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+b", buffering=0)  # noqa: SIM115
        self.fd = self._file.fileno()

    def ring(self) -> None:
        os.eventfd_write(self.fd, 1)

    def __del__(self) -> None:
        if hasattr(self, "_file"):  # opening it can fail
            self._file.close()


class Attached(Protocol):
    """A named buffer that is mapped in this process."""

    segment_id: int

    @property
    def idle(self) -> bool: ...
    def captured(self) -> bool: ...
    def close(self, site: int, step: int) -> object: ...
    def unmap(self) -> None: ...


class Resources:
    """An arena's session, engine and attached buffers.

    It has no reference to the runtime, so it can clean up after the runtime has been collected.

    Attributes:
        pause: The pause in force, if any.
        pausing: Held to pause or to resume. The listener never waits for it.
        changing: Whether the thread that holds ``pausing`` is moving the contents.
        on_close: Called as closing begins, the latest first.
        on_end: Called once the arena holds nothing and has left the broker.
    """

    def __init__(self, session: Session, engine: AnyEngine, alarm: Alarm) -> None:
        self.session = session
        self.engine = engine
        self.alarm = alarm
        self.attachments: set[Attached] = set()
        self.on_close: list[Callable[[], None]] = []
        self.on_end: Callable[[], None] = lambda: None
        self.lock = threading.RLock()
        self.pause: Pause | None = None
        self.pausing, self.changing = threading.RLock(), False
        self._life = session.life
        session.wake, session.mapped = alarm.ring, engine.mapped

    @property
    def released(self) -> bool:
        """Whether the arena is closed and holds no memory any more."""
        holding = self.attachments or self.session.held.ids() or self.engine.mapped()
        return self._life.phase in (Phase.CLOSED, Phase.ENDED) and not holding

    def at_close(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Have closing call it. Return a function that calls it sooner instead, and forgets it."""

        def sooner() -> None:
            with contextlib.suppress(ValueError):
                callbacks.remove(callback)
            callback()

        (callbacks := self.on_close).append(callback)
        return sooner

    def close(self, site: int = 0) -> None:
        """End every block, and give back all segments that no raw view or framework is using."""
        with self.lock:
            if self._life.phase is Phase.CLOSING:  # a finalizer has interrupted this thread's close
                return
            try:
                if not self._life.apply(Event.BEGIN_CLOSE):
                    return
                while self.on_close:
                    self.on_close.pop()()
                self._unmap_all_unused(site)
                self._life.apply(Event.FINISH_CLOSE)
            finally:
                self._life.apply(Event.INTERRUPT_CLOSE)
            self.report_close()

    def _unmap_all_unused(self, site: int) -> None:
        before = self.engine.mapped()
        try:
            if self.engine.heap.usable:  # closing it twice would unmap what raw views hold
                self.engine.close(site)
        finally:
            self.session.held.forget(set(before) - set(self.engine.mapped()))
        for each in self.attachments.copy():
            each.close(site, 0)
        self.session.held.forget(self._unmap_idle_attachments())

    def report_close(self) -> None:
        if self._life.connected:
            # This includes segments that another thread is still mapping or writing to.
            keep = self.session.held.ids()
            keep += set(self.engine.mapped()).difference(keep)
            with contextlib.suppress(ArenaError):
                request = pb.CloseArenaRequest(keep_segment_ids=keep)
                self.session.call(request, pb.CloseArenaResponse)

    def release_unused(self) -> None:
        """Give back the memory that finalizers have finished with."""
        with self.lock:
            done = self._unmap_idle_attachments()
            unheld = self._life.phase is Phase.CLOSED and not self.engine.heap.holders()
            if unheld and (rest := self.engine.mapped()):
                self.engine.finish()
                done += rest
            self.session.give_back(done)

    def _unmap_idle_attachments(self) -> list[int]:
        unmapped: list[int] = []
        for each in self.attachments.copy():
            # A finalizer may have unmapped it already. One in a capture is skipped and not waited
            # for, because the capturing thread may be the caller.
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
