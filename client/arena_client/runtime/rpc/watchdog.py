"""Deadlines that count only the time for which this process was running.

A call that passes its deadline loses an rpc arena. gRPC's own deadlines also count time under
Ctrl-Z, a debugger or a frozen container, and so would blame a broker that answered long ago.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from arena_client.transport.channel import Reply
from arena_client.transport.errors import NoAnswerError
from arena_client.transport.session import Session

_TICK_SECONDS = 0.05
_IDLE_SECONDS = 1.0


class Watchdog:
    """Makes calls, and times them by the ticks of a thread that runs while calls are being made."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._expired = False
        self._deadlines: dict[object, float] = {}  # by call
        self._elapsed = 0.0
        self._last_use = 0.0
        # It holds one item while no thread is counting. A finalizer may use it, unlike a lock.
        self._vacancy: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._vacancy.put(None)

    def call(
        self,
        request: object,
        reply: type[Reply],
        *,
        nbytes: int = 0,
        waits: bool = False,
        consume: Callable[[Any], Any] | None = None,
    ) -> Reply:
        """As ``Session.call``, except that no call can follow one that was overdue."""
        session, call = self._session, object()
        try:
            self._begin(call, session.timeout + session.allowance(nbytes, waits))
            return session.call_within(None, request, reply, consume)
        except NoAnswerError:
            if not self._expired:
                raise
            raise NoAnswerError(f"the broker at {session.path} did not answer in time") from None
        finally:
            self._deadlines.pop(call, None)

    def _begin(self, call: object, seconds: float) -> None:
        self._last_use = self._elapsed
        self._deadlines[call] = self._elapsed + seconds + _TICK_SECONDS
        if not self._vacancy.empty() and self._fill_vacancy():
            try:
                threading.Thread(target=self._count, name="arena-watchdog", daemon=True).start()
            except RuntimeError:  # no threads are left, or Python is exiting: the call goes untimed
                self._vacancy.put(None)

    def _fill_vacancy(self) -> bool:
        try:
            self._vacancy.get_nowait()
        except queue.Empty:
            return False
        return True

    def _count(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            self._elapsed += _TICK_SECONDS
            if deadlines := self._deadlines.copy().values():
                if min(deadlines) <= self._elapsed:
                    self._expired = True
                    self._session.channel.end_calls()
                    return
            elif self._elapsed - self._last_use > _IDLE_SECONDS:
                self._vacancy.put(None)
                # A call that began just now saw no vacancy, and so started no thread.
                if not (self._deadlines and self._fill_vacancy()):
                    return
