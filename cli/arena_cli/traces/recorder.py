"""Streams an arena's events to a file."""

from __future__ import annotations

import contextlib
import json
import linecache
import logging
import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from arena_cli.traces.model import COLUMNS, VERSION
from arena_cli.traces.sink import Sink
from arena_client.transport.forks import gate
from arena_core.engine import Engine
from arena_core.errors import ArenaError
from arena_core.findings import Finding, Place

if TYPE_CHECKING:
    from arena_client import Arena

_log = logging.getLogger("arena")

_ALLOC, _FREE, _STEP, _GROW, _SHRINK = range(5)  # TraceEvent::Kind
_Event = tuple[int, int, int, int, int]  # kind, block, address, size, site

_FLUSH_SECONDS = 0.5
_LONGEST_SOURCE = 200


class Recorder:
    """Records from now until ``close()``, or until the arena closes. A ``.gz`` file is compressed.

    Rows are written at each step boundary, whenever the heap's backlog is full, and twice a second.
    A forked child records nothing. If the file cannot be written, the program carries on without
    it, and ``close()`` raises.

    Raises:
        ValueError: The arena is in rpc mode, or the file is in use or is not a trace.
        OSError: The file cannot be opened.
    """

    def __init__(self, arena: Arena, path: str | os.PathLike[str]) -> None:
        engine = arena._backend
        if not isinstance(engine, Engine):
            raise ValueError("recording needs an arena in lease mode")
        arena._require_open()
        if any(isinstance(getattr(each, "__self__", None), Recorder) for each in arena._observers):
            raise ValueError("this arena is being recorded already")
        self._arena = arena
        self._heap = engine.heap
        self._rows = _Rows(arena)
        self._sink = Sink(path)
        self._lock = threading.RLock()
        self._writing = self._closed = False
        self._failure: OSError | None = None
        self._stop = threading.Event()

        gate.watched.add(self)
        if arena._sites is None:
            arena._use_sites(arena._reporter.sites)
        self._heap.record(True)
        segments = engine.supply.space.mappings.copy().values()
        self._rows.add_events((_GROW, 0, each.address, each.size, 0) for each in segments)
        self._rows.add_events(
            (_ALLOC, each.id, each.address, each.size, each.born_site)
            for each in self._heap.live_blocks()
        )
        arena._observers.append(self._flush)
        arena._tenancy.on_close.append(self._finish)
        self._flush()
        threading.Thread(target=self._keep_flushing, name="arena-recorder", daemon=True).start()

    def close(self) -> None:
        """Add debug mode's findings, and finish the file. Closing again does nothing."""
        if not self._closed and self._arena.debug:
            with contextlib.suppress(ArenaError):  # a capture or a failed stream
                self._arena._backend.check(self._arena._site())
        self._finish()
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
        self._lock = threading.RLock()
        self._sink.close()

    def _keep_flushing(self) -> None:
        while not self._stop.wait(_FLUSH_SECONDS):
            self._flush()

    def _flush(self) -> None:
        with self._lock:
            if self._closed or self._writing:  # a finalizer may allocate in the middle of a flush
                return
            self._writing = True
            try:
                self._rows.add_events(self._heap.take_events())
                self._rows.add_findings(self._arena._reporter.found)
                self._write()
            finally:
                self._writing = False

    def _write(self) -> None:
        if self._sink.occupied and not self._rows.any_work:
            return
        try:
            if rows := self._rows.take():
                self._sink.write(rows)
        except OSError as error:
            _log.error("recording to %s has stopped: %s", self._sink.path, error.strerror)
            self._failure = error
            self._detach()

    def _finish(self) -> None:
        if self._closed:
            return
        findings = self._arena._reporter.found
        with contextlib.suppress(ArenaError):
            findings = self._arena.findings()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._rows.add_events(self._heap.take_events())
            self._rows.add_findings(findings)
            self._rows.add_end()
            self._write()
            self._detach()
        if self._sink.occupied and not self._failure:
            _log.warning("nothing was allocated, so %s keeps its earlier trace", self._sink.path)

    def _detach(self) -> None:
        self._closed = True
        self._stop.set()
        self._heap.record(False)
        self._heap.take_events()
        self._sink.close()
        # Another thread may be going through the old list.
        self._arena._observers = [each for each in self._arena._observers if each != self._flush]


class _Rows:
    """Writes the format. It remembers only live blocks, segments, sites and findings."""

    def __init__(self, arena: Arena) -> None:
        self.any_work = False
        self._reporter = arena._reporter
        self._directory = os.path.join(os.getcwd(), "")
        self._ids: dict[int, int] = {}
        self._last_id = 0
        self._segments: set[int] = set()
        self._sites = {0}
        self._findings: dict[int, Finding] = {}  # by identity, which is quick to look up
        about = {
            "name": arena.name,
            "device": arena.device,
            "debug": arena.debug,
            "step": arena.stats().step,
        }
        self._pending = [",".join(COLUMNS) + "\n", f"version,{VERSION},,,,{_cell(about)}\n"]

    def take(self) -> str:
        rows, self._pending = self._pending, []
        return "".join(rows)

    def add_events(self, events: Iterable[_Event]) -> None:
        """What happened while recording was starting may come twice, or only as its end."""
        ids, add = self._ids, self._pending.append
        for kind, block, address, size, site in events:
            if kind == _ALLOC and block not in ids:
                if site not in self._sites:
                    self._add_site(site)
                self._last_id = number = self._last_id + 1
                add(f"alloc,{number},{size},{address},{site},\n")
                ids[block] = number
                self.any_work = True
            elif kind == _FREE and block in ids:
                add(f"free,{ids.pop(block)},,,,\n")
            elif kind == _STEP:
                add("step,,,,,\n")
                self.any_work = True
            elif kind == _GROW and address not in self._segments:
                self._segments.add(address)
                add(f"grow,,{size},{address},,\n")
            elif kind == _SHRINK and address in self._segments:
                self._segments.remove(address)
                add(f"shrink,,{size},{address},,\n")

    def _add_site(self, site: int) -> None:
        frames = self._frames(self._reporter.place(site))
        self._pending.append(f"site,{site},,,,{_cell({'frames': frames})}\n")
        self._sites.add(site)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        for finding in [each for each in findings if id(each) not in self._findings]:
            self._findings[id(finding)] = finding
            places = {
                "allocated": finding.allocated,
                "viewed": finding.viewed,
                "reclaimed": finding.reclaimed,
                "used" if finding.kind == "use-after-free" else "noticed": finding.used,
            }
            record = {
                "kind": finding.kind,
                "summary": finding.summary,
                "places": {label: self._frames(place) for label, place in places.items() if place},
            }
            self._pending.append(f"finding,,,,,{_cell(record)}\n")

    def add_end(self) -> None:
        self._pending.append("end,,,,,\n")

    def _frames(self, place: Place) -> list[dict[str, object]]:
        return [
            {
                "file": frame.file.removeprefix(self._directory),
                "line": frame.line,
                "function": frame.function,
                "source": linecache.getline(frame.file, frame.line).strip()[:_LONGEST_SOURCE],
            }
            for frame in place
        ]


def _cell(record: object) -> str:
    """Return JSON as a CSV cell: ASCII, and on one line."""
    return '"' + json.dumps(record, separators=(",", ":")).replace('"', '""') + '"'
