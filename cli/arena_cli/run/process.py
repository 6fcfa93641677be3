"""A hooked Python process: the run's own, one that was started under it, or a fork of either."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

import arena_client as ac
from arena_cli.run import command
from arena_cli.run.arenas import HOST, Arenas
from arena_cli.run.features import FEATURES
from arena_cli.run.findings import Findings
from arena_cli.run.frameworks import Frameworks
from arena_cli.run.identity import Identity, beside, identify, is_stream, rank_in
from arena_cli.run.outcomes import Report
from arena_cli.run.stderr import Stderr
from arena_cli.run.workspace import Workspace
from arena_core import _native

# Takes the run's own process's report and the program's exit status, and returns the run's.
Summarise = Callable[[Report, int], int]

_SIGTERM_SECONDS = 5  # for the final checks, after which SIGTERM takes its usual effect

# A program imports one of these only to start a fresh Python.
_STARTERS = {
    "multiprocessing.popen_spawn_posix",
    "multiprocessing.popen_forkserver",
    "torch.distributed.run",
}


def join(folder: str) -> Process:
    """Bring a Python that was started under a run into it."""
    workspace = Workspace(Path(folder))
    [options] = workspace.load("options")
    stderr = Stderr(options.stderr)
    try:
        findings = Findings(options.findings, workspace, stderr)
        return Process(options, workspace, findings, stderr)
    except (ac.ArenaError, OSError, ValueError) as error:
        # As an Exception it could pass for a missing framework, and be ignored.
        raise SystemExit(f"arena-broker run: {error}") from error


class Process:
    """Its maker tells ``frameworks`` what to hook. Only the run's own process has ``summarise``."""

    def __init__(
        self,
        options: argparse.Namespace,
        workspace: Workspace | None,
        findings: Findings,
        stderr: Stderr,
        summarise: Summarise | None = None,
    ) -> None:
        self._options = options
        self._workspace = workspace
        self._findings = findings
        self._stderr = stderr
        self._summarise = summarise
        self._features = [feature(options) for feature in FEATURES]
        self._arenas = Arenas(
            options, os.environ, self._features, workspace, found=self._found, opened=self._check_in
        )
        self.frameworks = Frameworks(
            self._arenas,
            self._features,
            os.environ,
            host_chosen=options.device == HOST,
            watching=options.watch,
        )
        self._poison_warning = _PoisonWarning()
        logging.getLogger("arena").addFilter(self._poison_warning)
        self._begin(fresh=True)
        self._arenas.start(at_once=summarise is not None)
        os.register_at_fork(after_in_parent=self._note_fork, after_in_child=self._forked)
        if workspace or options.debug or options.record:
            self._conclude_on_sudden_exit()

    def _begin(self, *, fresh: bool) -> None:
        self._pid = os.getpid()
        self._report_name = f"report-{time.monotonic_ns():020}-{self._pid}"
        self._concluding = threading.RLock()
        self._concluded = self._checking = self._terminated = self._has_forked = False
        if self._summarise:
            self._arenas.record = self._options.record
        elif not self._arenas.left_alone:
            self._arenas.record = self._trace_of_child(fresh=fresh)
            self._poison_warning.wanted = False

    def _trace_of_child(self, *, fresh: bool) -> Path | None:
        if not self._options.record or is_stream(self._options.record):
            return None
        label = f"pid{self._pid}"
        if (rank := rank_in(os.environ)) is not None and self._options.rank is None:
            first = fresh and self._workspace and self._workspace.claim(f"rank{rank}")
            label = f"rank{rank}" if first else f"rank{rank}-{label}"
        return beside(self._options.record, label)

    def _identity(self) -> Identity:
        return identify(os.environ, is_run=self._summarise is not None)

    def _found(self, finding: ac.Finding) -> None:
        if not self._arenas.left_alone:
            self._findings.add(finding, self._identity())

    def _check_in(self) -> None:
        """Leave a first report, so that the summary knows of this process even if it is killed."""
        if not self._concluded:
            self._save(Report(self._identity(), self._arenas.outcomes()))

    def _save(self, report: Report) -> None:
        if self._workspace and not self._summarise:
            with contextlib.suppress(FileNotFoundError):  # the run has ended
                self._workspace.save(self._report_name, report)

    # Forks.

    def _note_fork(self) -> None:
        self._has_forked = True

    def _forked(self) -> None:
        # subprocess runs these handlers for a preexec_fn, in a child that is about to call exec.
        caller = sys._getframe().f_back  # noqa: SLF001
        will_exec = caller is not None and caller.f_globals.get("__name__") == "subprocess"
        followed = self._options.children and not will_exec and not self._concluded
        self._summarise = None
        self._stderr.forked()
        self._findings.forked()
        on_host = self._arenas.forked(followed=followed)
        self._begin(fresh=False)
        for feature in self._features:
            feature.forked()
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if followed:
            self._conclude_on_sigterm()
            if on_host:
                self.frameworks.hook_again_on_host()

    # Endings.

    def _conclude_on_sudden_exit(self) -> None:
        """Exit handlers run neither on SIGTERM nor on ``os._exit``, which end most workers."""
        leave = os._exit

        def _exit(status: int) -> NoReturn:
            try:
                status = self.conclude(status)
            finally:
                leave(status)

        os._exit = _exit
        self._conclude_on_sigterm()

    def _conclude_on_sigterm(self) -> None:
        wanted = self._options.debug or self._options.record
        if wanted and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # only the main thread may set a handler
                signal.signal(signal.SIGTERM, self._terminate)
                _native.limit_sigterm_handler(_SIGTERM_SECONDS)

    def _terminate(self, number: int, _frame: FrameType | None) -> None:
        if signal.getsignal(number) != self._terminate:
            return  # the program's own handler is calling the one that it replaced
        with self._concluding:
            self._terminated = True
            if self._checking:
                return  # the signal has interrupted `conclude`, which ends the process when done
        try:
            self.conclude(-number)
        finally:
            command.die_by(number)

    def conclude(self, status: int = 0) -> int:
        """Make the final checks once, and return the status that this process is to exit with."""
        if self._arenas.left_alone or os.getpid() != self._pid:
            return status
        with self._concluding:
            if self._concluded:
                return status
            self._concluded = self._checking = True
            try:
                report = self._final_report()
                if report.outcomes or report.frameworks:
                    self._save(report)
                return self._summarise(report, status) if self._summarise else status
            finally:
                self._checking = False
                if self._terminated:
                    command.die_by(signal.SIGTERM)

    def _final_report(self) -> Report:
        for feature in self._features:
            feature.concluded()
        report = Report(self._identity(), self._arenas.conclude(), concluded=True)
        self._findings.save()
        report.frameworks = self.frameworks.notes()
        report.unwatched = [*self.frameworks.unwatched(), *self._unwatched_children()]
        report.notes = [note for feature in self._features for note in feature.notes()]
        return report

    def _unwatched_children(self) -> list[str]:
        if self._options.no_children:
            return ["child processes (--no-children)"]
        if not self._options.children and (self._has_forked or _STARTERS & sys.modules.keys()):
            return ["child processes (--debug and --record follow them)"]
        return []


class _PoisonWarning(logging.Filter):
    """Lets the warning of poison's cost through once, and not for each arena and each worker."""

    wanted = True

    def filter(self, record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("poison is on"):
            return True
        wanted, self.wanted = self.wanted, False
        return wanted
