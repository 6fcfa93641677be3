"""Streams an arena's events to a file.

One thread does all the writing, and the program waits for it. Signal handlers never run on that
thread, so Ctrl-C cannot lose a batch and leave frees in the file without their allocations.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading

from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_client.tracing.rows import ALLOC, GROW, Rows
from arena_client.tracing.sink import Sink
from arena_client.transport.forks import gate
from arena_core.errors import ArenaError
from arena_core.findings import Finding
from arena_core.interrupts import uninterrupted, uninterrupted_methods

_log = logging.getLogger("arena")

_FLUSH_SECONDS = 0.5
# A finalizer that runs on the writer's thread may need a lock that the waiting thread holds.
_LONGEST_WAIT_SECONDS = 10.0

_Waiter = queue.SimpleQueue[None]  # an Event that is interrupted can be left locked


@uninterrupted_methods()
class Recorder:
    """Records from now until ``close()``, or until the arena closes. A ``.gz`` file is compressed.

    Rows are written at each scope's exit and reset, when the heap's backlog is full, and twice a
    second. A forked child records nothing. If the file cannot be written, the program carries on
    without it, and ``close()`` raises.

    Raises:
        ValueError: The arena is in rpc mode, or the file is in use or is not a trace.
        OSError: The file cannot be opened.
    """

    def __init__(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        self._started = False
        try:
            self._start(runtime, path)
        except BaseException:  # Ctrl-C arrives here, before a `with` statement has the recorder
            if self._started:
                self._finish()
            raise

    @uninterrupted
    def _start(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        if not isinstance(runtime, LeaseRuntime):
            raise ValueError("recording needs an arena in lease mode")
        runtime.require_open()
        if any(isinstance(getattr(each, "__self__", None), Recorder) for each in runtime.observers):
            raise ValueError("this arena is being recorded already")
        self._runtime = runtime
        self._heap = runtime.heap
        self._rows = Rows(runtime)
        self._sink = Sink(path)
        self._closed = False
        self._failure: OSError | None = None
        self._last_findings: list[Finding] | None = None  # set to end the trace
        self._waiters: queue.SimpleQueue[_Waiter] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._run, name="arena-recorder", daemon=True)

        gate.watched.add(self)
        runtime.record_sites(runtime.log.sites)
        self._heap.reports.record(True)
        segments = runtime.engine.segments.space.mappings.copy().values()
        self._rows.add_events((GROW, 0, each.address, each.size, 0) for each in segments)
        self._rows.add_events(
            (ALLOC, each.id, each.address, each.size, each.born_site)
            for each in self._heap.reports.live_blocks()
        )
        runtime.observers.append(self._catch_up)
        runtime.resources.on_close.append(self._finish)
        self._writer.start()
        self._started = True
        self._catch_up()

    def close(self) -> None:
        """Add debug mode's findings, and finish the file. Closing again does nothing."""
        if not self._closed and self._runtime.debug:
            with contextlib.suppress(ArenaError):  # a capture or a failed stream
                self._runtime.engine.check(self._runtime.site())
        self._finish()
        with contextlib.suppress(ValueError):
            self._runtime.resources.on_close.remove(self._finish)
        failure, self._failure = self._failure, None
        if failure:
            raise OSError(failure.errno, failure.strerror, self._sink.path)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def disown(self) -> None:
        """Leave the file to the parent. Called in a child, straight after the fork."""
        self._closed, self._failure = True, None
        self._sink.close()

    def _catch_up(self) -> None:
        if self._closed or threading.current_thread() is self._writer:
            return
        written = _Waiter()
        self._waiters.put(written)
        with contextlib.suppress(queue.Empty):
            written.get(timeout=_LONGEST_WAIT_SECONDS)

    def _finish(self) -> None:
        if not self._closed:
            findings = self._runtime.log.found
            with contextlib.suppress(ArenaError):
                findings = self._runtime.findings()
            self._last_findings = findings
            self._waiters.put(_Waiter())
        if self._writer.is_alive() and threading.current_thread() is not self._writer:
            self._writer.join()

    def _run(self) -> None:
        waiter = _Waiter()
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    waiter = self._waiters.get(timeout=_FLUSH_SECONDS)
                last = self._last_findings
                self._write(last)
                if last is not None:
                    return
                waiter.put(None)
        except OSError as error:
            _log.error("recording to %s has stopped: %s", self._sink.path, error.strerror)
            self._failure = error
        finally:
            self._stop()
            waiter.put(None)

    def _write(self, last_findings: list[Finding] | None) -> None:
        self._rows.add_recorded(self._heap.reports)
        self._rows.add_findings(last_findings or self._runtime.log.found)
        if last_findings is not None:
            self._rows.add_end()
        if self._rows.any_work or not self._sink.occupied:
            if rows := self._rows.take():
                self._sink.write(rows)
        elif last_findings is not None:
            _log.warning("nothing was allocated, so %s keeps its earlier trace", self._sink.path)

    def _stop(self) -> None:
        self._closed = True
        self._heap.reports.record(False)
        self._heap.reports.take_events()
        # Another thread may be going through the old list.
        self._runtime.observers = [
            each for each in self._runtime.observers if each != self._catch_up
        ]
        while not self._waiters.empty():
            self._waiters.get().put(None)
        self._sink.close()
