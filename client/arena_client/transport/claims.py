"""An arena's claim on its broker's memory, and what it tells the broker about a pause.

No call waits in the broker, since a fork waits for calls in progress. A claim joins the queue and
returns, and the listener wakes the waiting thread when the answer is ready.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from arena_client.lifecycle import Lifecycle, Link
from arena_client.transport.channel import Reply
from arena_client.transport.deadline import Deadline
from arena_core.errors import ArenaError, BrokerUnavailableError, OutOfMemoryError
from arena_core.interrupts import interruptible
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto.link_pb2 import Notice

_log = logging.getLogger("arena")

_ASK_AGAIN_SECONDS = 1.0  # in case a notice is lost, or the listener is busy
_RETRY_SECONDS = 0.05  # while there is no broker
_REPORT_SECONDS = 60.0


class WaitTimeoutError(OutOfMemoryError, TimeoutError):
    """The room did not become free in time."""


class _Session(Protocol):
    path: Path
    life: Lifecycle
    terms: pb.OpenArenaResponse
    wake: Callable[[], None]

    def call(self, request: object, reply: type[Reply]) -> Reply: ...


class Claims:
    """Any thread may use it.

    Attributes:
        terms: Those of the present broker, which may not be the one that opened the arena.
        held: The room that the broker has set aside for the arena.
        asked_to_pause: Whether `arena-broker pause` is in force.
        on_notice: Called on the listener's thread with each notice from the broker.
    """

    def __init__(self, session: _Session) -> None:
        self.terms = session.terms
        self.held: pb.Room | None = None
        self.asked_to_pause = False
        self.on_notice: list[Callable[[Notice], None]] = []
        self._session: _Session = weakref.proxy(session)
        self._turn_id = 0  # 0 if a restarted broker has given the turn a new one
        self._spill = pb.ReportSpillRequest()
        # Not Events, whose lock Ctrl-C can leave held.
        self._answers: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._claimant: int | None = None  # the thread in the arena's one place in the queue
        self._lock = threading.RLock()  # never held during a wait for room
        self._release_due = self._spill_due = False
        self._quiet_until = 0.0

    def require_support(self) -> None:
        if not self.terms.HasField("spill"):
            raise ArenaError(
                f"the broker at {self._session.path} is too old for pauses and turns; restart it "
                "with this version of arena-broker"
            )

    @property
    def spill_dir(self) -> Path | None:
        directory = self.terms.spill.directory
        return Path(directory) if directory else None

    def enlarge(self, nbytes: int, deadline: Deadline) -> None:
        """Replace the claim in force, if any, with a larger one of the same kind."""
        room = pb.Room(nbytes=nbytes)
        if held := self.held:
            room.turn, room.learning = held.turn, held.learning
            room.switch_seconds = held.switch_seconds
        self.claim(room, deadline)

    def claim(self, room: pb.Room, deadline: Deadline) -> None:
        """Queue for room. It replaces the claim in force, and lasts until ``release``.

        Raises:
            WaitTimeoutError: It was not granted in time.
            OutOfMemoryError: It is above the quota, or waiting could never end.
        """
        self._session.life.raise_failure()  # a forked child may have inherited the lock held
        me = threading.get_ident()
        interrupts = self._claimant == me  # as a signal handler may
        try:
            self._become_claimant(room, deadline)
            self._turn_id = self._await_grant(room, deadline)
            self.held, self._release_due = room, False
        except BaseException as error:
            if self._claimant == me and not isinstance(error, OutOfMemoryError):
                self.held, self._release_due = None, True  # the request may still be queued
            raise
        finally:
            if self._claimant == me and not interrupts:
                self._claimant = None
            if self._release_due:
                self._session.wake()

    def _become_claimant(self, room: pb.Room, deadline: Deadline) -> None:
        me = threading.get_ident()
        while True:
            with self._lock:
                if self._claimant in (None, me):
                    self._claimant = me
                    return
            if not deadline.left:
                raise self._timed_out(room, deadline, OutOfMemoryError("another thread is ahead"))
            interruptible(time.sleep, min(_RETRY_SECONDS, deadline.left))

    def _await_grant(self, room: pb.Room, deadline: Deadline) -> int:
        session = self._session
        while True:
            self.require_support()
            if not session.life.open:
                raise session.life.failure() or ArenaError("the arena is closed")
            wait = deadline.left > 0
            try:
                if not session.life.connected:
                    raise BrokerUnavailableError(f"the broker at {session.path} has gone away")
                reply = session.call(pb.ClaimRequest(room=room, wait=wait), pb.ClaimResponse)
                if reply.granted:
                    return reply.turn_id
                reason, interval = reply.waiting_for, _ASK_AGAIN_SECONDS
            except BrokerUnavailableError as error:
                if not wait or session.life.link in (Link.LOST, Link.MISMATCHED):
                    raise
                reason, interval = str(error), _RETRY_SECONDS
            except OutOfMemoryError as error:
                if wait or error.over_quota:
                    raise
                raise self._timed_out(room, deadline, error) from None
            if (now := time.monotonic()) >= self._quiet_until:
                self._quiet_until = now + _REPORT_SECONDS
                _log.warning("%r is waiting for %s: %s", session.terms.name, _title(room), reason)
            with contextlib.suppress(queue.Empty):
                interruptible(self._answers.get, timeout=min(interval, deadline.left))

    def _timed_out(self, room: pb.Room, deadline: Deadline, why: OutOfMemoryError) -> ArenaError:
        name = self._session.terms.name
        message = f"{name!r} waited {deadline.timeout:g} s for {_title(room)}: {why}"
        return WaitTimeoutError(message, **vars(why))

    def ask_again(self) -> None:
        """Wake the thread that is waiting for room."""
        self._answers.put(None)

    def release(self) -> None:
        """Give up the claim. If the broker cannot be told, the listener tells it later."""
        if self.held:
            self.held, self._release_due = None, True
        self.attend()

    def report_spilled(self, nbytes: int) -> None:
        """State the size of the arena's copy.

        Raises:
            OutOfMemoryError: The broker's spill capacity has no room for it.
        """
        report = pb.ReportSpillRequest(nbytes=nbytes, paused=self._spill.paused)
        if nbytes > self._spill.nbytes:
            self.require_support()
            before = self._spill
            try:
                self._spill = report
                self._session.call(report, pb.ReportSpillResponse)
            except BaseException:
                self._spill, self._spill_due = before, True  # the broker may have counted it
                raise
            return
        if nbytes < self._spill.nbytes:
            self._spill, self._spill_due = report, True
        self.attend()

    def report_paused(self, paused: bool) -> None:
        """Say whether the arena is paused at the request of `arena-broker pause`."""
        if paused != self._spill.paused:
            self._spill.paused, self._spill_due = paused, True
        self.attend()

    def attend(self) -> None:
        """Tell the broker what has been given up, unless another thread is claiming."""
        life = self._session.life
        if not ((self._release_due or self._spill_due) and life.open and life.connected):
            return
        try:
            with self._lock, contextlib.suppress(ArenaError):
                if self._release_due and not self._claimant:
                    self._session.call(pb.ReleaseClaimRequest(), pb.ReleaseClaimResponse)
                    self._release_due = False
                if self._spill_due:
                    self._session.call(self._spill, pb.ReportSpillResponse)
                    self._spill_due = False
        except BaseException:
            self._session.wake()
            raise

    def await_resume_request(self) -> None:
        while self.asked_to_pause and self._session.life.open:
            with contextlib.suppress(queue.Empty):
                interruptible(self._requests.get, timeout=_ASK_AGAIN_SECONDS)

    def hear(self, notice: Notice) -> None:
        if notice.claim_answered:
            self.ask_again()
        if notice.HasField("pause"):
            self.asked_to_pause = notice.pause
            self._requests.put(None)
        if not self.held or self._turn_id not in (0, notice.turn_wanted.turn_id):
            notice.ClearField("turn_wanted")  # it is about a turn that has ended
        for listener in self.on_notice:
            listener(notice)

    def describe(self, resume: pb.OpenArenaRequest.Resume) -> None:
        """Fill in what a restarted broker must know."""
        resume.spilled_bytes, resume.paused = self._spill.nbytes, self._spill.paused
        resume.asked_to_pause, self._turn_id = self.asked_to_pause, 0
        if held := self.held:
            resume.room.CopyFrom(held)


def _title(room: pb.Room) -> str:
    return "its turn" if room.turn else f"room for {format_size(room.nbytes)}"
