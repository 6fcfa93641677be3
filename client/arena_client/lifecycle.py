"""An arena's states and their transitions. This file does no I/O.

The state has three parts. ``Phase`` is how far the arena is from open to ended, ``Link`` is the
state of its connection to the broker, and ``Memory`` is where its contents are. ``TRANSITIONS``
lists every change to any of them.
"""

from __future__ import annotations

import threading
from enum import Enum, auto

from arena_core.errors import ArenaError, BrokerUnavailableError


class Phase(Enum):
    OPEN = auto()
    CLOSE_DUE = auto()  # it was dropped, or its close was interrupted, so the listener closes it
    CLOSING = auto()  # a thread is ending its blocks and unmapping its segments
    CLOSED = auto()  # only the segments under raw views and frameworks' arrays are still mapped
    ENDED = auto()  # it holds nothing, and has left the broker
    INHERITED = auto()  # this is a forked child's copy, which can do nothing


class Link(Enum):
    CONNECTED = auto()
    MISMATCHED = auto()  # to a new broker that counts the arena's memory but cannot add to it
    RECONNECTING = auto()
    LOST = auto()


class Memory(Enum):
    MAPPED = auto()
    PAUSED = auto()  # it holds no segment, and keeps a copy of its contents


class Event(Enum):
    DROP = auto()
    BEGIN_CLOSE = auto()
    INTERRUPT_CLOSE = auto()
    FINISH_CLOSE = auto()
    END = auto()
    DISCONNECT = auto()
    RECONNECT = auto()
    MISMATCH = auto()
    LOSE = auto()
    PAUSE = auto()
    RESUME = auto()


State = Phase | Link | Memory


# For each event: the states that accept it, and the state that it leads to. Other states ignore it.
# A fork leads from any phase to INHERITED.
TRANSITIONS: dict[Event, tuple[tuple[State, ...], State]] = {
    Event.DROP: ((Phase.OPEN,), Phase.CLOSE_DUE),
    Event.BEGIN_CLOSE: ((Phase.OPEN, Phase.CLOSE_DUE), Phase.CLOSING),
    Event.INTERRUPT_CLOSE: ((Phase.CLOSING,), Phase.CLOSE_DUE),
    Event.FINISH_CLOSE: ((Phase.CLOSING,), Phase.CLOSED),
    Event.END: ((Phase.OPEN, Phase.CLOSED), Phase.ENDED),  # from OPEN if opening fails
    Event.DISCONNECT: ((Link.CONNECTED, Link.MISMATCHED), Link.RECONNECTING),
    Event.RECONNECT: ((Link.RECONNECTING,), Link.CONNECTED),
    Event.MISMATCH: ((Link.RECONNECTING,), Link.MISMATCHED),
    Event.LOSE: ((Link.CONNECTED, Link.MISMATCHED, Link.RECONNECTING), Link.LOST),
    Event.PAUSE: ((Memory.MAPPED,), Memory.PAUSED),
    Event.RESUME: ((Memory.PAUSED,), Memory.MAPPED),
}


class Lifecycle:
    """One arena's present state. Any thread, finalizer or signal handler may use it."""

    def __init__(self) -> None:
        self.phase = Phase.OPEN
        self.link = Link.CONNECTED
        self.memory = Memory.MAPPED
        self._why_lost = ""
        self._lock = threading.RLock()

    def apply(self, event: Event) -> bool:
        """Make an event's transition. False if the present state ignores the event."""
        sources, target = TRANSITIONS[event]
        with self._lock:
            if isinstance(target, Phase) and self.phase in sources:
                self.phase = target
            elif isinstance(target, Link) and self.link in sources:
                self.link = target
            elif isinstance(target, Memory) and self.memory in sources:
                self.memory = target
            else:
                return False
        return True

    def lose(self, why: str) -> None:
        """Mark the arena as permanently lost. The first reason is the one that errors show."""
        self._why_lost = self._why_lost or why
        self.apply(Event.LOSE)

    def forked(self) -> None:
        self._lock = threading.RLock()  # a thread that the child does not have may hold the old one
        self.phase = Phase.INHERITED

    @property
    def open(self) -> bool:
        return self.phase is Phase.OPEN

    @property
    def paused(self) -> bool:
        return self.open and self.memory is Memory.PAUSED

    @property
    def inherited(self) -> bool:
        return self.phase is Phase.INHERITED

    @property
    def lost(self) -> bool:
        return self.link is Link.LOST

    @property
    def connected(self) -> bool:
        return self.link in (Link.CONNECTED, Link.MISMATCHED) and self.phase is not Phase.ENDED

    def failure(self) -> ArenaError | None:
        """Return the error for an arena that a fork or its broker has made unusable."""
        if self.inherited:
            return ArenaError(
                "this arena belongs to the parent process and is inert after a fork; open a new one"
            )
        return BrokerUnavailableError(self._why_lost) if self.lost else None

    def raise_failure(self) -> None:
        if self.inherited or self.lost:
            raise self.failure()  # type: ignore[misc]
