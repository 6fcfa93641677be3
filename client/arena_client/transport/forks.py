"""Keeps connections safe across ``fork``.

While a channel is open, gRPC starts its threads again in every child, and they abort a child that
closes its descriptors, as ``subprocess`` and ``pexpect`` do. So a fork waits for calls to end, and
closes the channels, which stops gRPC. The next call opens a new one.

If a call does not end, the child must leave the inherited gRPC objects alone. In any case it closes
the inherited descriptors: while it holds those, its parent's memory cannot be freed.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Protocol

from arena_core.interrupts import uninterrupted

_LONGEST_WAIT_SECONDS = 5.0
_GRPC_THREADS = (b"event_engine", b"lifeguard", b"grpc_")  # how their names begin
_POLL_SECONDS = 0.001
_IDLE_POLLS = 50


class Inherited(Protocol):
    def disown(self) -> None:
        """Called in a child, straight after the fork."""


class Caller(Protocol):
    def hang_up(self) -> None:
        """Close the gRPC channels until the next call."""


class _Gate:
    """Delays forks. Held around each use of gRPC, and while a descriptor is not yet tracked."""

    def __init__(self) -> None:
        self.watched: weakref.WeakSet[Inherited] = weakref.WeakSet()
        self.callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._reset()
        os.register_at_fork(
            before=self._shut, after_in_parent=self._open, after_in_child=self._child
        )

    def _reset(self) -> None:
        # Taken directly, since a signal can interrupt a Condition's own __enter__ with it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._inside: list[int] = []
        self._forking: list[int] = []
        self._used = False  # since gRPC last stopped; its threads outlast a closed channel

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._lock:
            while self._forking and me not in self._inside and me not in self._forking:
                self._changed.wait()
            self._inside.append(me)
            self._used = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside.remove(threading.get_ident())
            if self._forking:
                self._changed.notify_all()

    @uninterrupted
    def _shut(self) -> None:
        me = threading.get_ident()
        with self._lock:
            self._forking.append(me)
            self._changed.wait_for(lambda: set(self._inside) <= {me}, _LONGEST_WAIT_SECONDS)
            if self._used and not self._inside:
                for each in list(self.callers):
                    each.hang_up()
                _await_grpc_threads()
                self._used = False

    @uninterrupted
    def _open(self) -> None:
        with self._lock:
            self._forking.remove(threading.get_ident())
            self._changed.notify_all()

    @uninterrupted
    def _child(self) -> None:
        mine = [each for each in self._inside if each == threading.get_ident()]
        self._reset()
        self._inside, self._used = mine, bool(mine)
        for each in list(self.watched):
            each.disown()
        self.watched.clear()
        self.callers.clear()


def _await_grpc_threads() -> None:
    """gRPC may stop in the background. If its threads sleep on, the program is using it too."""
    deadline, idle_polls = time.monotonic() + _LONGEST_WAIT_SECONDS, 0
    while (states := _grpc_thread_states()) and idle_polls < _IDLE_POLLS:
        if time.monotonic() > deadline:
            return
        idle_polls += states == {b"S"}
        time.sleep(_POLL_SECONDS)


def _grpc_thread_states() -> set[bytes]:
    states = set()
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has ended
            name, _, rest = (task / "stat").read_bytes().partition(b"(")[2].rpartition(b") ")
            if name.startswith(_GRPC_THREADS):
                states.add(rest[:1])
    return states


gate = _Gate()
