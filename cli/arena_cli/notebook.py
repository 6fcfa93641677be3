"""``%load_ext arena_client``: debug mode in IPython, with each finding shown under its cell."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from arena_cli.run.findings import Findings
from arena_cli.run.options import parse
from arena_cli.run.process import Process
from arena_cli.run.stderr import Silence
from arena_client import Arena, ArenaError, Finding, connecting
from arena_client.arena import runtime_of
from arena_client.runtime.base import Runtime, existing_runtimes
from arena_core.findings import frames_of
from arena_core.policy import debug_from_environment


def load_ipython_extension(shell: Any) -> None:
    if not connecting.watchers:  # under `arena-broker run` this process is hooked already
        _hook_this_process()
        print(
            "arena-broker: debug mode is on until the kernel restarts. Arrays that exist already, "
            "and child processes, are not watched."
        )
    elif not debug_from_environment(os.environ):
        raise ArenaError("this kernel is under `arena-broker run`, which needs --debug for that")
    cells = _Cells(shell)
    for runtime in existing_runtimes():
        runtime.log.listeners.append(cells.show)
    connecting.watchers.append(cells.watch)
    shell.events.register("post_run_cell", cells.check)


def _hook_this_process() -> None:
    options = parse(["--debug", "--no-children", "-m", "notebook"], os.environ)
    os.environ["ARENA_BROKER_DEBUG"] = "1"  # for the arenas that a cell opens itself
    Process(options, None, Findings(None, None, Silence()), Silence()).frameworks.hook_on_import()


class _Cells:
    """Shows a finding once in each cell that causes it, so a rerun does not look like a fix."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._shown: set[object] = set()  # the signatures of those under the running cell
        self._extents: dict[object, int] = {}  # each finding's count, or a leak's bytes

    def watch(self, arena: Arena) -> None:
        runtime_of(arena).log.listeners.append(self.show)

    def show(self, finding: Finding) -> None:
        if finding.signature not in self._shown:
            self._shown.add(finding.signature)
            print(self._with_cell_names(finding), file=sys.stderr, flush=True)

    def check(self, _result: object) -> None:
        """Verify all memory now, or the next cell would be blamed for what this one did."""
        for runtime in existing_runtimes():
            if runtime.debug and runtime.heap.usable:
                with contextlib.suppress(ArenaError):  # a capture or a failed stream prevents it
                    self._check(runtime)
        self._shown.clear()

    def _check(self, runtime: Runtime) -> None:
        runtime.engine.check(0)
        for finding in runtime.findings():
            key = id(runtime), finding.signature
            extent = finding.nbytes if finding.kind == "leak" else finding.count
            if extent > self._extents.get(key, 0):
                self.show(finding)
            self._extents[key] = extent

    def _with_cell_names(self, finding: Finding) -> str:
        """A cell's code has a temporary file's name, where a traceback says ``Cell In[3]``."""
        text = str(finding)
        for place in (finding.allocated, finding.viewed, finding.reclaimed, finding.used):
            for frame in frames_of(place):
                if name := self._shell.compile.format_code_name(frame.file):
                    text = text.replace(frame.file, " ".join(name))
        return text
