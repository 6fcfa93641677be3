"""Puts the heap's events into the recorded format."""

from __future__ import annotations

import json
import linecache
import os
from collections.abc import Iterable

from arena_client.runtime.base import Runtime
from arena_client.tracing.format import COLUMNS, VERSION
from arena_core._native import Reports, TraceText
from arena_core.findings import Finding, Place, frames_of

ALLOC, FREE, STEP, GROW, SHRINK = range(5)  # TraceEvent::Kind
Event = tuple[int, int, int, int, int]  # kind, block, address, size, site

_LONGEST_SOURCE = 200


class Rows:
    """Formats a trace's rows. It remembers only live blocks, segments, sites and findings."""

    def __init__(self, runtime: Runtime) -> None:
        self._log = runtime.log
        self._directory = os.path.join(os.getcwd(), "")
        self._events = TraceText()
        self._findings: set[object] = set()  # signatures
        self._leaks: dict[object, Finding] = {}
        about = {
            "name": runtime.session.terms.name,
            "device": runtime.device.name,
            "debug": runtime.debug,
            "step": runtime.stats().step,
        }
        self._pending = [",".join(COLUMNS) + "\n", f"version,{VERSION},,,,{_cell(about)}\n"]

    def take(self) -> str:
        rows, self._pending = self._pending, []
        return "".join(rows)

    @property
    def any_work(self) -> bool:
        """Whether there has been an allocation or a step."""
        return self._events.any_work

    def add_events(self, events: Iterable[Event]) -> None:
        self._events.add(list(events))
        self._take_events()

    def add_recorded(self, reports: Reports) -> None:
        """Add the events that a heap has recorded since the last call."""
        self._events.add_recorded(reports)
        self._take_events()

    def _take_events(self) -> None:
        new_sites, rows = self._events.take()
        for site in new_sites:
            frames = self._frames(frames_of(self._log.place(site)))
            self._pending.append(f"site,{site},,,,{_cell({'frames': frames})}\n")
        self._pending.append(rows)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Add those that are new. A leak's figures keep changing, so its row waits for the end."""
        for finding in findings:
            if finding.kind == "leak":
                self._leaks[finding.signature] = finding
            elif finding.signature not in self._findings:
                self._findings.add(finding.signature)
                self._add_finding(finding)

    def _add_finding(self, finding: Finding) -> None:
        places = {
            "allocated": finding.allocated,
            "viewed": finding.viewed if finding.viewed != finding.allocated else (),
            "reclaimed": finding.reclaimed,
            finding.label_of_use: finding.used,
        }
        record = {
            "kind": finding.kind,
            "summary": finding.summary,
            "places": {label: self._frames(place) for label, place in places.items() if place},
        }
        self._pending.append(f"finding,,,,,{_cell(record)}\n")

    def add_end(self) -> None:
        for leak in self._leaks.values():
            self._add_finding(leak)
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
