"""The part of a runtime that is the same in both modes."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from arena_client.runtime import shapes
from arena_client.runtime.bad_reads import note_bad_reads
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.leaks.watch import LeakWatch
from arena_client.runtime.listener import Listener
from arena_client.runtime.owner import Owner
from arena_client.runtime.protocols import AnyHeap
from arena_client.runtime.stats import Stats
from arena_core import _native
from arena_core.errors import ArenaError, BrokerUnavailableError, CaptureError
from arena_core.findings import Finding
from arena_core.interrupts import uninterrupted
from arena_core.sizes import parse_size

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_log = logging.getLogger("arena")

_runtimes: weakref.WeakKeyDictionary[Runtime, None] = weakref.WeakKeyDictionary()


class Runtime(Owner):
    """The state behind an Arena. Storages and hooks keep it alive; collecting it closes the arena.

    Attributes:
        resources: What the arena holds, and the callbacks that run when it closes.
        observers: Called whenever the heap's findings and events are collected.
    """

    mode: ClassVar[str]
    heap: AnyHeap

    def __init__(self, listener: Listener, log: FindingsLog) -> None:
        self.listener = listener
        self.resources = resources = listener.resources
        self.engine = engine = resources.engine
        self.stream = engine.stream
        self.observers: list[Callable[[], None]] = []
        self.peak_before_reset = 0  # of live bytes
        counts = engine.heap.growth if isinstance(engine.heap, _native.Heap) else None
        on_host = engine.access.device.host_addressable
        self.leaks = LeakWatch(counts, engine.leaks, log, on_host=on_host)
        super().__init__(
            engine.heap,
            engine.access,
            engine.stream.handle,
            resources.session,
            log,
            # Plain functions, since the garbage collector cannot see a cycle through native code.
            alloc=Runtime._alloc,
            empty=Runtime._empty,
            dtype=shapes.as_dtype,
            grow=Runtime._grow,
            collect=Runtime.collect_findings,
            attend=Runtime.raise_findings,
        )
        listener.start()
        _runtimes[self] = None
        if self.debug:
            at_exit = partial(_check_at_exit, weakref.ref(self))
            atexit.register(at_exit)
            resources.on_close.append(partial(atexit.unregister, at_exit))

    def require_open(self) -> None:
        self.life.raise_failure()
        if not self.heap.usable:
            raise ArenaError("the arena is closed")

    # The native alloc and empty handle the common case, and call these for the rest.

    def _alloc(self, nbytes: int | str, *, persistent: bool = False, stream: object = None) -> Any:
        return self.place(parse_size(nbytes), None, None, *self._placement(persistent, stream))

    def _empty(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        persistent: bool = False,
        stream: object = None,
    ) -> Any:
        element = shapes.as_dtype(dtype)
        extents = shapes.as_shape(shape, element.itemsize)
        nbytes = math.prod(extents) * element.itemsize
        return self.place(nbytes, extents, element, *self._placement(persistent, stream))

    def _placement(self, persistent: bool, stream: object) -> tuple[int, int]:
        flags = _native.PERSISTENT if persistent else 0
        if stream is None:
            return self.stream.handle, flags
        return self.access.streams.note(stream, allocating=True), flags

    @uninterrupted
    def _grow(self, size: int, stream: int, site: int, flags: int) -> tuple[int, int]:
        self.require_open()
        scope = self.open_scope()
        return self.engine.alloc(size, stream, scope.id if scope else 0, site, flags)

    def open_scope(self) -> Any:
        """Return the caller's innermost ``ScopeState`` that is still open, or None."""
        scope = self.scope()
        return scope and scope.innermost_open()

    def make_current(self, scope: Any) -> None:
        """Make a ``ScopeState``, or None, the innermost scope of the calling thread or task."""
        self.set_scope(scope, scope.id if scope else 0)

    def counters(self) -> dict[str, int]:
        return self.heap.reports.counters()

    def reset_peaks(self) -> None:
        self.peak_before_reset = max(self.peak_before_reset, self.counters()["peak_live_bytes"])
        self.heap.reports.reset_peaks()

    def stats(self) -> Stats:
        self.life.raise_failure()
        figures: dict[str, Any] = self.counters()
        figures["capturing"] = bool(figures["capturing"])
        return Stats(**figures, rpcs=self.session.rpcs)

    # Findings.

    def findings(self) -> list[Finding]:
        leaks = []
        if self.debug and self.heap.usable:
            leaks = self.leaks.pending()
            self.collect_findings()
        return [*self.log.found, *leaks]

    @uninterrupted
    def collect_findings(self) -> None:
        """Move the heap's findings to the log without raising them, and run the observers."""
        if self.debug:
            self.log.add(self.engine.corruptions())
            if isinstance(self.heap, _native.Heap):
                note_bad_reads(self.heap, self.log)
            self.leaks.attend()
        for observer in self.observers:
            observer()

    @uninterrupted
    def raise_findings(self) -> None:
        self.collect_findings()
        self.log.raise_unraised()

    def after_reclaim(self) -> None:
        """Raise or log whatever the reclaim of a step, a scope or a reset has found."""
        if self.heap.usable:
            self.engine.raise_deferred()
            if self.engine.policy.word:
                self.warn_of_skipped_fills()
            self.raise_findings()

    def warn_of_skipped_fills(self) -> None:
        for count in self.heap.captures.take_skipped():
            _log.warning(
                "a graph capture kept %d reclaimed block(s) from being poisoned; a stale read "
                "inside that graph will not show as NaN",
                count,
            )

    def final_check(self) -> None:
        """Verify all memory and look for leaks, before the heap is closed."""
        if self.debug and self.heap.usable:
            self.leaks.conclude()
            with contextlib.suppress(ArenaError):  # a capture or a failed stream prevents it
                self.engine.check(self.site())
            self.collect_findings()

    def check_unclosed(self) -> None:
        """Make the final check of an arena that the program never closes, and log the result."""
        if self.heap.usable:
            with contextlib.suppress(ArenaError):
                self.final_check()
            self.log.show_unraised()

    # Closing.

    def close(self) -> None:
        if not self.life.open:
            return
        if self.device.queues_work and self._capturing():
            raise CaptureError("an arena cannot be closed while one of its streams is capturing")
        try:
            with contextlib.suppress(BrokerUnavailableError):
                self.final_check()
        finally:
            self.listener.close(self.site())
        self.log.raise_unraised()

    def _capturing(self) -> bool:
        with contextlib.suppress(ArenaError):
            return any(map(self.device.capturing, {self.stream.handle, *self.heap.known_streams()}))
        return False

    @uninterrupted
    def __del__(self) -> None:
        if self.life.open:
            if self.debug:
                self.resources.on_close.append(self.check_unclosed)
            self.listener.close_soon()


def existing_runtimes() -> list[Runtime]:
    """Return this process's runtimes, closed ones included, the newest first."""
    return [runtime for reference in reversed(_runtimes.keyrefs()) if (runtime := reference())]


def _check_at_exit(reference: weakref.ref[Runtime]) -> None:
    if runtime := reference():
        runtime.check_unclosed()
