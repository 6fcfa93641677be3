"""Keeps connections safe across ``fork``.

gRPC repairs itself in a child only if no thread was inside it, so a fork waits for calls to end.
A child must then leave the inherited gRPC objects alone, and close the inherited descriptors:
while it holds those, its parent's memory cannot be freed.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Protocol

_LONGEST_WAIT_SECONDS = 5.0


class Inherited(Protocol):
    def disown(self) -> None:
        """Called in a child, straight after the fork."""


class _Gate:
    """Delays forks. Held around each use of gRPC, and while a descriptor is not yet tracked."""

    def __init__(self) -> None:
        self.watched: weakref.WeakSet[Inherited] = weakref.WeakSet()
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

    def __enter__(self) -> None:
        me = threading.get_ident()
        with self._lock:
            while self._forking and me not in self._inside and me not in self._forking:
                self._changed.wait()
            self._inside.append(me)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside.remove(threading.get_ident())
            if self._forking:
                self._changed.notify_all()

    def _shut(self) -> None:
        me = threading.get_ident()
        with self._lock:
            self._forking.append(me)
            self._changed.wait_for(lambda: set(self._inside) <= {me}, _LONGEST_WAIT_SECONDS)

    def _open(self) -> None:
        with self._lock:
            self._forking.remove(threading.get_ident())
            self._changed.notify_all()

    def _child(self) -> None:
        mine = [each for each in self._inside if each == threading.get_ident()]
        self._reset()
        self._inside = mine
        for each in list(self.watched):
            each.disown()
        self.watched.clear()


gate = _Gate()
