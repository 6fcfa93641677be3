"""``arena-broker run``: runs an unmodified program with its frameworks allocating from arenas.

A script or a module runs in this process, and any other command in a child. ``process`` hooks one
Python, ``workspace`` joins several into one run, and ``features`` holds the optional parts.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from arena_cli import startup
from arena_cli.run import command, program, summary
from arena_cli.run.arenas import arena_options, give_name_to_main_trace
from arena_cli.run.features import FEATURES
from arena_cli.run.findings import Findings
from arena_cli.run.options import FOUND_A_BUG, parse
from arena_cli.run.outcomes import Report
from arena_cli.run.process import Process
from arena_cli.run.stderr import Stderr, file_id, flush_program_output
from arena_cli.run.workspace import Workspace
from arena_client.transport.channel import open_link
from arena_proto.addresses import socket_path


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments, os.environ)
    options.stderr = file_id(2)
    run = _Run(options)
    return run.command() if options.is_command else run.script()


class _Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._stderr = Stderr(options.stderr)
        self._workspace = Workspace.create() if options.is_command or options.children else None
        self._findings = Findings(options.findings, self._workspace, self._stderr)
        self._findings.begin()

        # These are the defaults of any arena that the program opens itself.
        if options.debug:
            os.environ["ARENA_BROKER_DEBUG"] = "1"
        if options.poison:
            os.environ["ARENA_BROKER_POISON"] = "1" if options.poison is True else options.poison

        startup.stop_following(os.environ)  # of an outer run
        if self._workspace:
            self._workspace.save("options", options)
            startup.follow(os.environ, str(self._workspace.folder), alone=not options.children)

    def script(self) -> int:
        options = self._options
        process = Process(options, self._workspace, self._findings, self._stderr, self._summarise)
        process.frameworks.hook_on_import()
        status = program.run(options.program, options.is_module)
        return process.conclude(status)

    def command(self) -> int:
        options = self._options
        # What every process would refuse is refused once, before the command starts.
        arena_options(options, [feature(options) for feature in FEATURES], os.environ)
        if options.socket and not os.environ.get("ARENA_BROKER_WAIT"):
            open_link(socket_path(options.socket), timeout=5.0).close()
        if options.record and options.record.exists():
            from arena_client.tracing.sink import Sink

            Sink(options.record).close()

        status = self._summarise(None, command.run(options.program, os.environ))
        return command.die_by(-status) if status < 0 else status

    def _summarise(self, own: Report | None, status: int) -> int:
        """Print the summary, and return the run's exit status."""
        reports, notes = [own] if own else [], []
        if self._workspace:
            reports += self._workspace.load("report-*")
            notes += self._workspace.unhooked()
        has_ranks = any(report.process.rank != self._options.rank for report in reports)
        if self._options.record and reports and not own and not has_ranks:
            give_name_to_main_trace(self._options.record, summary.main_report(reports).outcomes)
        findings, errors = self._findings.finish()
        if findings and self._options.findings:
            notes.append(f"the findings are in {self._options.findings}")
        if status >= 0:  # a signal's handler may have interrupted a write to these streams
            flush_program_output()
        self._stderr.print(summary.describe(reports, findings, [*notes, *errors]))
        failed = errors or any(each.errors for report in reports for each in report.outcomes)
        return status or (FOUND_A_BUG if findings else int(bool(failed)))
