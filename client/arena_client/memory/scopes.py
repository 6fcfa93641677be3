"""Scopes, steps and captures, as context managers."""

from __future__ import annotations

import contextlib
from typing import Any

from arena_client.memory import kept_arrays, safe_points
from arena_client.runtime.base import Runtime
from arena_client.runtime.scope_state import ScopeState
from arena_core.errors import BrokerUnavailableError, CaptureError, ScopeError
from arena_core.interrupts import uninterrupted_methods


@uninterrupted_methods()
class Scope:
    """Reclaims what its thread or task allocates inside it, even if that is still referenced."""

    def __init__(self, state: ScopeState) -> None:
        self.name = state.name
        self._state = state
        self._runtime = state.runtime

    def __enter__(self) -> Scope:
        try:
            self._state.begin()
            self._runtime.make_current(self._state)
        except KeyboardInterrupt:
            self._state.end(failed=True)
            raise
        return self

    def keep(self, *storages: Any) -> Any:
        """Move storages to the enclosing scope at exit. Return the storage, or a tuple of them.

        Under ``reclaim=True`` they may also be the framework's own arrays. Lists, tuples and
        dicts are searched for them, to any depth.
        """
        self._runtime.require_open()
        if not self._state.open:
            raise ScopeError("keep() needs a scope that is open")
        for block in kept_arrays.blocks_of(self._runtime, storages):
            if block:
                self._runtime.heap.scopes.keep(self._state.id, block)
        return storages[0] if len(storages) == 1 else storages

    def close(self) -> None:
        """Leave the scope now. Closing it again does nothing."""
        self._state.end(failed=False)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._state.id:
            raise ScopeError("the scope was never entered")
        try:
            self._state.end(failed=kind is not None)
        finally:
            self._state.overdue = True
        if self._runtime.session.claims.asked_to_pause and not (kind or self._state.depth):
            safe_points.obey_pause(self._runtime)


@uninterrupted_methods()
class Capture:
    """Tells the arena that a graph is being captured, and holds the graph's memory afterwards."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._id = 0
        self._released = False

    def __enter__(self) -> Capture:
        runtime = self._runtime
        runtime.require_open()
        if self._id:
            raise CaptureError("a capture is entered once; make a new one")
        may_wait = runtime.device.queues_work and not runtime.heap.capturing(runtime.stream.handle)
        self._id = runtime.heap.captures.begin()
        # A graph cannot wait for work from before its capture, such as a poison fill. By now the
        # arena's own stream follows all such work on free memory.
        if may_wait:
            runtime.device.synchronize([runtime.stream.handle], check=False)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        runtime = self._runtime
        if not runtime.heap.usable:
            return
        with contextlib.suppress(*([BrokerUnavailableError] if kind else [])):
            runtime.heap.captures.end()
            runtime.heap.collect()
            runtime.warn_of_skipped_fills()

    def release(self) -> None:
        """Say that the graph will not run again, so that its memory can be used for anything."""
        if not self._id:
            raise CaptureError("the capture was never entered")
        if not self._released and self._runtime.heap.usable:
            self._runtime.heap.captures.release(self._id)
        self._released = True
