"""In debug mode, checks PyTorch's operators for reads of unwritten memory and of dead blocks."""

from __future__ import annotations

import argparse
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from arena_cli.run.feature import Feature
from arena_client.frameworks.torch import checks
from arena_client.runtime.base import Runtime
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.lease import LeaseRuntime
from arena_core.errors import ArenaError
from arena_core.findings import Finding

if TYPE_CHECKING:
    from arena_client.frameworks.torch.checks.observer import OperatorChecks


class Operators(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._checks: OperatorChecks | None = None
        self._notes: list[str] = []
        self._begin()

    def _begin(self) -> None:
        self._runtimes: weakref.WeakSet[LeaseRuntime] = weakref.WeakSet()
        # CPU tensors are checked before any arena opens. The first arena's log takes the findings.
        self._early = FindingsLog()
        self._early.quiet = True
        self._log: FindingsLog | None = None

    def arena_opened(self, runtime: LeaseRuntime) -> None:
        self.own_arena_opened(runtime)
        if self._log is None:
            self._log = runtime.log
            self._early.listeners.append(self._pass_on)
            for finding in self._early.found:
                self._pass_on(finding)

    def _pass_on(self, finding: Finding) -> None:
        assert self._log
        self._log.note(finding)

    def own_arena_opened(self, runtime: Runtime) -> None:
        if isinstance(runtime, LeaseRuntime) and runtime.debug:
            self._runtimes.add(runtime)
            if self._checks:
                self._checks.watch(runtime)

    def torch_imported(self, torch: Any) -> None:
        if not self.options.debug:
            return
        try:
            self._checks = checks.install()
        except ArenaError as reason:
            self._notes.append(f"PyTorch's operators got no checks: {reason}")
            return
        for runtime in self._runtimes:
            self._checks.watch(runtime)
        self._checks.start(self._log or self._early)
        if threading.current_thread() is not threading.main_thread():
            self._notes.append(
                "PyTorch was imported in a thread, so operators in older threads were not checked"
            )

    def forked(self) -> None:
        self._begin()
        if self._checks:
            self._checks.forget_parent()
            if self.options.children:
                self._checks.start(self._early)

    def step_ended(self) -> None:
        if self._checks:
            self._checks.end_step()

    def concluded(self) -> None:
        if self._checks:
            self._checks.conclude()

    def notes(self) -> Sequence[str]:
        if not self._checks:
            return self._notes
        notes = ["reads inside PyTorch's compiled or custom kernels and graphs were not checked"]
        if missed := self._checks.failures + self._checks.scanner.skipped:
            notes.append(f"{missed} scan(s) of PyTorch's tensors could not be made")
        return [*notes, *self._notes]
