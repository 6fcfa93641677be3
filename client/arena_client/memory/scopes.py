"""Scopes, steps and captures, as context managers."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import TYPE_CHECKING, Any

from arena_client import arrays
from arena_client.storage import Storage
from arena_core.errors import BrokerUnavailableError, CaptureError, ScopeError
from arena_proto import limits

if TYPE_CHECKING:
    from arena_client.arena import Arena


class Scope:
    """Reclaims what its thread or task allocates inside it, even if that is still referenced."""

    def __init__(self, arena: Arena, name: str, *, step: bool, reclaim: bool) -> None:
        self.name = limits.check_name(name, "a scope's name")
        self._arena = arena
        self._step = step
        self._reclaim = reclaim
        self._id = 0
        self._open = False
        self._parent: Scope | None = None
        self._inner: set[Scope] = set()
        self._depth = 0
        self._overdue = False  # its with block is over, so it ends as soon as it can

    def __enter__(self) -> Scope:
        try:
            self._begin()
            self._arena._set_scope(self)
        except KeyboardInterrupt:
            self._end(failed=True)
            raise
        return self

    def _begin(self) -> None:
        arena = self._arena
        arena._require_open()
        if self._id:
            raise ScopeError("a scope is entered once; make a new one")
        self._parent = parent = arena._open_scope()
        self._depth = parent._depth + 1 if parent else 0
        if self._depth >= limits.SCOPE_DEPTH:
            raise ScopeError(f"scopes nest at most {limits.SCOPE_DEPTH} deep")
        parent_id = parent._id if parent else 0
        self._id = arena._engine.enter_scope(parent_id, self.name, self._step, self._reclaim)
        self._open = True
        if parent:
            parent._inner.add(self)

    def keep(self, *storages: Any) -> Any:
        """Have these move to the enclosing scope at exit, and return the one, or all as a tuple.

        Under ``reclaim=True`` they may also be the framework's own arrays.
        """
        self._arena._require_open()
        if not self._open:
            raise ScopeError("keep() needs a scope that is open")
        for block in [self._block_of(each) for each in storages]:
            if block:
                self._arena._engine.keep(self._id, block)
        return storages[0] if len(storages) == 1 else storages

    def _block_of(self, kept: Any) -> int:
        arena = self._arena
        if not isinstance(kept, Storage):
            found = arena._engine.blocks_at(arrays.address_of(kept))
            if live := [block.id for block in found if block.fate == "live"]:
                return live[0]
            raise ValueError("that array's memory is not a live block of this arena")
        if not kept.alive:
            raise kept._owner._dead(kept, "keep()")
        if kept._owner is not arena and kept._owner._session is not arena._session:
            raise ValueError("that storage belongs to another arena")
        return kept._id if kept._owner is arena else 0  # no scope takes an attached one

    def close(self) -> None:
        """Leave the scope now. Closing it again does nothing."""
        self._end(failed=False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._id:
            raise ScopeError("the scope was never entered")
        try:
            self._end(failed=kind is not None)
        finally:
            self._overdue = True

    def _end(self, *, failed: bool) -> None:
        if not self._open:
            return
        arena = self._arena
        if self._inner and arena._engine.usable:
            raise ScopeError(
                f"scopes close innermost first, and {self.name!r} still has one open inside it"
            )
        try:
            if arena._engine.usable:
                with contextlib.suppress(ScopeError):  # an interrupted exit had got this far
                    arena._engine.exit_scope(self._id, failed, arena._site(), False)
        except BrokerUnavailableError:
            self._leave()
            if not failed:
                raise
            return
        self._leave()
        if not failed:
            if arena._session.lost:
                raise BrokerUnavailableError(arena._session.lost)
            arena._after_reclaim()

    def _leave(self) -> None:
        if parent := self._parent:
            parent._inner.discard(self)
        self._open = False
        if self._arena._scope() is self:
            self._arena._set_scope(parent)
        if parent:
            parent._end_if_overdue()

    def _end_if_overdue(self) -> None:
        """Finish an exit that a scope inside it, or Ctrl-C, held up."""
        if self._overdue and not self._inner:
            self._end(failed=True)


class Capture:
    """Tells the arena that a graph is being captured, and holds the graph's memory afterwards."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._id = 0
        self._released = False

    def __enter__(self) -> Capture:
        arena = self._arena
        arena._require_open()
        if self._id:
            raise CaptureError("a capture is entered once; make a new one")
        on_cuda = arena._device.ordinal is not None
        may_wait = on_cuda and not arena._engine.capturing(arena.stream.handle)
        self._id = arena._engine.begin_capture()
        # A graph cannot wait for work from before its capture, such as a poison fill. By now the
        # arena's own stream follows all such work on free memory.
        if may_wait:
            arena._device.synchronize([arena.stream.handle], check=False)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        arena = self._arena
        if not arena._engine.usable:
            return
        with contextlib.suppress(*([BrokerUnavailableError] if kind else [])):
            arena._engine.end_capture()
            arena._engine.collect()
            arena._warn_of_skipped_fills()

    def release(self) -> None:
        """Say that the graph will not run again, so that its memory can be used for anything."""
        if not self._id:
            raise CaptureError("the capture was never entered")
        if not self._released and self._arena._engine.usable:
            self._arena._engine.release_capture(self._id)
        self._released = True
