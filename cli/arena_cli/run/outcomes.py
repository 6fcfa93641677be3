"""What becomes of each arena, and of each process, in a run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import arena_client as ac
from arena_cli.run.identity import Identity
from arena_client.runtime.base import Runtime
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.resources import Resources

if TYPE_CHECKING:
    from arena_client.tracing.recorder import Recorder


@dataclass
class Outcome:
    """One arena's figures. ``broker`` is how the summary names it, or None for a program's own."""

    device: str
    broker: str | None
    debug: bool
    poison: bool
    trace: Path | None = None
    counters: dict[str, int] = field(default_factory=dict)
    mentions: list[ac.Finding] = field(default_factory=list)  # shown, but not findings
    errors: list[str] = field(default_factory=list)


@dataclass
class Report:
    """One process's part of the summary.

    Attributes:
        concluded: False if the process was killed, or is still running.
        frameworks: For each one that was imported, what went wrong, or an empty string.
        unwatched: Kinds of memory that the process used, and that no arena served.
        notes: The features' lines.
    """

    process: Identity
    outcomes: list[Outcome]
    concluded: bool = False
    frameworks: dict[str, str] = field(default_factory=dict)
    unwatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def allocations(self) -> int:
        return sum(each.counters.get("allocations", 0) for each in self.outcomes)


class Watch:
    """Passes on an arena's findings as they come, and fills in its outcome.

    It does not keep the arena alive, since a test suite may open and drop thousands.
    """

    def __init__(
        self, runtime: Runtime, broker: str | None, found: Callable[[ac.Finding], None]
    ) -> None:
        poison = bool(runtime.engine.policy.word)
        self.outcome = Outcome(runtime.device.name, broker, runtime.debug, poison)
        self.recorder: Recorder | None = None
        self._runtime = weakref.ref(runtime)
        self._found = found
        self._counts: dict[object, int] = {}  # that have been passed on, by signature
        self._closed = False
        runtime.log.quiet = True
        runtime.log.listeners.append(self._pass_on)
        if broker is None:
            runtime.resources.on_close.append(partial(self._close, runtime.resources, runtime.log))

    def _pass_on(self, finding: ac.Finding) -> None:
        before = self._counts.get(finding.signature, 0)
        if finding.count > before or finding.kind == "leak":
            self._counts[finding.signature] = max(finding.count, before)
            self._found(replace(finding, count=max(finding.count - before, 0)))

    def _close(self, resources: Resources, log: FindingsLog) -> None:
        self._closed = True
        self._take_stock(resources, log)

    def conclude(self) -> None:
        """Check the arena for the last time, and finish its trace. The arena stays open."""
        if not self._closed and (runtime := self._runtime()):
            with self._noting_errors():
                runtime.final_check()
            self._take_stock(runtime.resources, runtime.log)
        if self.recorder:
            with self._noting_errors():
                self.recorder.close()

    def _take_stock(self, resources: Resources, log: FindingsLog) -> None:
        runtime, findings = self._runtime(), log.found
        with self._noting_errors():
            resources.session.life.raise_failure()
            counters = self.outcome.counters = dict(resources.engine.heap.reports.counters())
            if runtime:
                peak = max(counters["peak_live_bytes"], runtime.peak_before_reset)
                counters["peak_live_bytes"] = peak
                findings = runtime.findings()
        self.outcome.mentions = log.mentions
        for finding in findings:
            self._pass_on(finding)

    @contextlib.contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (ac.ArenaError, OSError) as error:
            # The program has had its own chance to learn that its arena was lost.
            if self.outcome.broker or not isinstance(error, ac.ArenaError):
                self.outcome.errors.append(str(error))
