"""``--trap``, and what debug mode does when a program prints a NaN, fails or crashes."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType, TracebackType
from typing import TextIO

from arena_cli.run.feature import Feature
from arena_client.debug.operands import users_frame
from arena_client.debug.symptoms import SYMPTOM, Symptoms
from arena_client.runtime.bad_reads import read_out_of_bounds
from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native
from arena_core.findings import Finding, Place
from arena_core.records import BlockInfo, Corruption

_FOUND_A_BUG = 3


class MemoryChecks(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        if options.trap and options.device not in (None, "host"):
            raise ValueError("--trap works on host memory only, and --device names a GPU")
        self._runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()
        self._trapping: list[LeaseRuntime] = []  # a forked child still has its parent's traps
        self._symptoms = Symptoms(self._on_host)
        self._searching = threading.Lock()
        self._reporting = threading.Lock()
        self._watching = False
        if options.debug:
            _native.report_crashes(self._on_fault)

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--trap",
            action="store_true",
            help="stop at the very access that overruns an array or uses a freed one; "
            "host memory only; implies --debug",
        )

    @staticmethod
    def implies_debug(options: argparse.Namespace) -> bool:
        return bool(options.trap)

    def arena_opened(self, runtime: LeaseRuntime) -> None:
        self.own_arena_opened(runtime)
        if self.options.trap and not runtime.device.queues_work:
            runtime.heap.checks.enable_traps()
            self._trapping.append(runtime)

    def own_arena_opened(self, runtime: Runtime) -> None:
        if runtime.debug:
            self._runtimes.add(runtime)
        if self._on_host() and not self._watching:
            self._watching = True
            self._watch_exceptions()
            for stream in (sys.stdout, sys.stderr):
                self._watch_output(stream)

    def forked(self) -> None:
        self._searching, self._reporting = threading.Lock(), threading.Lock()

    def notes(self) -> Sequence[str]:
        if not self.options.trap:
            return ()
        notes = []
        usable = [runtime for runtime in self._trapping if runtime.heap.usable]
        if missed := sum(runtime.heap.checks.missed_traps() for runtime in usable):
            notes.append(
                f"--trap: {missed:,} arrays had poison and guards but no trap; "
                "raise vm.max_map_count to trap more at once"
            )
        if any(runtime.device.queues_work for runtime in self._runtimes):
            notes.append("--trap: memory on a GPU has poison and guards but no traps")
        return notes

    def _on_host(self) -> list[LeaseRuntime]:
        leased = [runtime for runtime in self._runtimes if isinstance(runtime, LeaseRuntime)]
        return [each for each in leased if each.heap.usable and not each.device.queues_work]

    # Symptoms. A search that fails must not change what the program does.

    def _watch_output(self, stream: TextIO) -> None:
        def write(text: str) -> int:
            written = original(text)
            suspicious = isinstance(text, str) and SYMPTOM.search(text)
            if suspicious and self._searching.acquire(blocking=False):
                try:
                    with contextlib.suppress(Exception):
                        self._symptoms.printed(text, sys._getframe(1))  # noqa: SLF001
                finally:
                    self._searching.release()
            return written

        with contextlib.suppress(AttributeError):  # the program has no such stream
            original = stream.write
            stream.write = write  # type: ignore[method-assign]

    def _watch_exceptions(self) -> None:
        original = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
            original(kind, error, at)
            with contextlib.suppress(Exception):
                self._symptoms.raised(error)

        sys.excepthook = hook

    # Fatal signals.

    def _on_fault(self, address: int, is_write: bool | None, resumable: bool) -> bool:
        """Return whether the access may be repeated. Otherwise the signal ends the process."""
        own_frame = sys._getframe().f_back  # noqa: SLF001
        # A thread with no Python, such as one of OpenMP's, usually works for the main thread.
        frame = own_frame or sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
        with self._reporting:
            for runtime in self._trapping:
                if block := runtime.heap.checks.trap_at(address):
                    finding = _trapped(runtime, block, address, is_write)
                    if not own_frame and (found := _users_frame(frame)):
                        finding = replace(finding, used=found[1])
                    return _stop_at_trap(runtime, finding, address, resumable)
            self._report_crash(frame, all_threads=not (own_frame and resumable))
        return False

    def _report_crash(self, frame: FrameType | None, *, all_threads: bool) -> None:
        if not faulthandler.is_enabled():  # or else it prints the stack itself
            os.write(2, b"arena-broker run: the program has crashed\n")
            faulthandler.dump_traceback(2, all_threads)
        for runtime in self._on_host():
            runtime.heap.checks.verify_all(runtime.site())
        for each in list(self._runtimes):
            if each.heap.usable:
                with contextlib.suppress(Exception):
                    each.collect_findings()
        if found := _users_frame(frame):
            with contextlib.suppress(Exception):
                self._symptoms.crashed(*found)


def _users_frame(frame: FrameType | None) -> tuple[FrameType, Place] | None:
    return users_frame(traceback.walk_stack(frame)) if frame else None


def _trapped(runtime: Runtime, block: BlockInfo, address: int, is_write: bool | None) -> Finding:
    log, site, offset = runtime.log, runtime.site(), address - block.address
    if is_write:
        return log.corruption(Corruption(block.fate == "live", address, block, site))
    if block.fate == "live":
        return read_out_of_bounds(log, block, site, offset)
    return log.bad_read("use-after-free", block, site, offset=offset)


def _stop_at_trap(runtime: LeaseRuntime, finding: Finding, address: int, resumable: bool) -> bool:
    """End the process, unless the finding is suppressed."""
    runtime.heap.checks.lift_trap(address)
    if resumable and runtime.log.suppressions.apply_to(finding):
        return True
    runtime.log.note(replace(finding, summary=f"{finding.summary}; --trap stopped the access"))
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(_FOUND_A_BUG)  # under `run` this prints the summary
