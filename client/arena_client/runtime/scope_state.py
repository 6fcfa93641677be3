"""One scope's place among the open scopes, and the rules for entering and leaving it."""

from __future__ import annotations

import contextlib

from arena_client.runtime.base import Runtime
from arena_core.errors import BrokerUnavailableError, ScopeError
from arena_proto import limits


class ScopeState:
    """``begin`` and ``end`` may block, so asyncio runs them on another thread.

    Attributes:
        id: The heap's number for it, or 0 before it begins.
        overdue: Its ``with`` block is over, so it ends as soon as it has no scope open inside.
    """

    def __init__(self, runtime: Runtime, name: str, *, step: bool, reclaim: bool) -> None:
        self.runtime = runtime
        self.name = limits.check_name(name, "a scope's name")
        self.id = self.depth = 0
        self.open = self.overdue = False
        self.parent: ScopeState | None = None
        self.inner: set[ScopeState] = set()
        self._step = step
        self._reclaim = reclaim

    def begin(self) -> None:
        runtime = self.runtime
        runtime.require_open()
        if self.id:
            raise ScopeError("a scope is entered once; make a new one")
        self.parent = parent = runtime.open_scope()
        self.depth = parent.depth + 1 if parent else 0
        if self.depth >= limits.SCOPE_DEPTH:
            raise ScopeError(f"scopes nest at most {limits.SCOPE_DEPTH} deep")
        parent_id = parent.id if parent else 0
        self.id = runtime.heap.scopes.enter(parent_id, self.name, self._step, self._reclaim)
        self.open = True
        if parent:
            parent.inner.add(self)

    def end(self, *, failed: bool) -> None:
        if not self.open:
            return
        runtime = self.runtime
        if self.inner and runtime.heap.usable:
            raise ScopeError(
                f"scopes close innermost first, and {self.name!r} still has one open inside it"
            )
        try:
            if runtime.heap.usable:
                with contextlib.suppress(ScopeError):  # an interrupted exit already ended it
                    runtime.heap.scopes.exit(self.id, failed, runtime.site(), False)
        except BrokerUnavailableError:
            self._leave()
            if not failed:
                raise
            return
        self._leave()
        if not failed:
            if runtime.life.lost:
                runtime.life.raise_failure()
            runtime.after_reclaim()

    def end_if_overdue(self) -> None:
        """Finish an exit that was delayed by an open inner scope or by Ctrl-C."""
        if self.overdue and not self.inner:
            self.end(failed=True)

    def innermost_open(self) -> ScopeState | None:
        """Move the caller out of scopes that have ended elsewhere, and return where it now is."""
        scope: ScopeState | None = self
        while scope:
            scope.end_if_overdue()
            if scope.open:
                break
            scope = scope.parent
            self.runtime.make_current(scope)
        return scope

    def _leave(self) -> None:
        if parent := self.parent:
            parent.inner.discard(self)
        self.open = False
        if self.runtime.scope() is self:
            self.runtime.make_current(parent)
        if parent:
            parent.end_if_overdue()


def require_outside_scopes(runtime: Runtime, operation: str) -> None:
    runtime.require_open()
    if scope := runtime.open_scope():
        where = f"scope {scope.name!r}" if scope.name else "a scope"
        raise ScopeError(f"{operation} cannot be called inside {where}")
