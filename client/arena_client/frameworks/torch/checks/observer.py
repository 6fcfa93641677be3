"""Looks at each operator's arguments, and turns bad reads into findings."""

from __future__ import annotations

import atexit
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from arena_client.frameworks.torch.checks import dispatch, sparse
from arena_client.frameworks.torch.checks.dispatch import Arguments, Keywords
from arena_client.frameworks.torch.checks.operators import Operator
from arena_client.frameworks.torch.checks.scans import Scanner
from arena_client.frameworks.torch.checks.unwritten import Finish, Unwritten, storage_id
from arena_client.frameworks.torch.checks.verdicts import Read, Verdicts
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.lease import LeaseRuntime
from arena_core.records import BlockInfo, Corruption

_storage_start: Callable[[torch.Tensor], int] = torch._C._data_address

_SECONDS_BETWEEN_VERDICTS = 2.0  # in a program that has no steps


class OperatorChecks:
    """The checks of one process. They are active between ``start`` and ``stop``.

    Attributes:
        failures: How many operators went unchecked because a check raised, as for lack of memory.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.active = False
        self.failures = 0
        self.scanner = Scanner()
        self._clock = clock
        self._next_verdict = 0.0
        self._logs: list[FindingsLog] = []
        self._wording = FindingsLog()  # its sites outlast any one arena's
        self._arenas: dict[Callable[[int], bool], weakref.ref[LeaseRuntime]] = {}
        self._verdicts = Verdicts(self._report)
        self._unwritten = Unwritten(self.scanner, self._verdicts, self._wording.sites.here)
        self._lock = threading.RLock()
        self._kernels = dispatch.install(self)
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=self.forget_parent)
        atexit.register(self._switch_off)

    def start(self, log: FindingsLog) -> bool:
        """Check this thread and new ones, and note reads of unwritten memory in ``log``.

        Returns:
            Whether this thread was being checked already, to be given to ``stop``.
        """
        with self._lock:
            self._logs.append(log)
            self.active = True
        return dispatch.observe_this_thread(True)

    def stop(self, log: FindingsLog, was_checked: bool) -> None:
        dispatch.observe_this_thread(was_checked)
        self.conclude()
        with self._lock:
            if log in self._logs:  # which it is not in a forked child
                self._logs.remove(log)
            if not self._logs:
                self.active = False
                self._unwritten.clear()

    def watch(self, runtime: LeaseRuntime) -> None:
        """Note reads of a debug arena's dead blocks in its own log, until it closes."""
        if any(each() is runtime for each in self._arenas.values()):
            return
        is_dead = runtime.heap.reports.dead_at
        # The dictionary is replaced and never changed, since operators read it without the lock.
        self._arenas = {**self._arenas, is_dead: weakref.ref(runtime)}

        def forget() -> None:
            self._arenas = {test: each for test, each in self._arenas.items() if test != is_dead}

        runtime.resources.on_close.append(forget)

    def end_step(self) -> None:
        """Read the answers that have arrived. This does not wait for a GPU."""
        if self._verdicts.events or self._verdicts.unconfirmed:
            self._guarded(self._advance)
            self._guarded(self._verdicts.settle)

    def conclude(self) -> None:
        """Wait for every scan, and report what is still unconfirmed."""
        if self.active:
            self._guarded(self.scanner.wait)
            self._guarded(self._advance)
            self._guarded(functools.partial(self._verdicts.settle, final=True))

    def forget_parent(self) -> None:
        """In a forked child, switch off until the next ``start``. Only the first call counts."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._switch_off()
            self.failures = 0
            self.scanner.reset()

    def _switch_off(self) -> None:
        self.active, self._logs, self._arenas = False, [], {}
        self._lock = threading.RLock()
        self._verdicts.events.clear()
        self._verdicts.unconfirmed.clear()
        dispatch.observe_this_thread(False)

    def before(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Finish | None:
        # This runs for every operator, so the case of good arguments is kept short.
        if self._verdicts.events or self._verdicts.unconfirmed:
            self._guarded(self._attend)
        if operator.allocates:
            return functools.partial(self._guarded, self._unwritten.allocated)
        marks, marked = self._unwritten.marks, False
        for parameter in operator.parameters:
            position = parameter.position
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            for tensor in value if type(value) is list else (value,):
                if isinstance(tensor, torch.Tensor):
                    try:
                        start = _storage_start(tensor)
                    except RuntimeError:  # it has no memory of its own
                        return None
                    marked = marked or (bool(marks) and storage_id(tensor) in marks)
                    for is_dead in self._arenas:
                        if is_dead(start) and not operator.ignores(parameter, kwargs):
                            self._guarded(self._read_dead, is_dead, operator, tensor)
        if operator.resizes:
            size = self._guarded(lambda: args[0].untyped_storage().nbytes())
            return lambda _: self._guarded(self._unwritten.allocated, args[0], size)
        finish = marked and self._guarded(self._unwritten.before, operator, args, kwargs)
        return functools.partial(self._guarded, finish) if finish else None

    def accumulating(self, args: Arguments) -> None:
        self._guarded(self._accumulate, *args[:2])

    def _accumulate(self, target: torch.Tensor, operand: object) -> None:
        if (offset := sparse.stray_offset(target, operand)) is None:
            return
        start = _storage_start(target)
        for runtime in filter(None, (each() for each in self._arenas.values())):
            log = runtime.log
            for block in runtime.heap.reports.blocks_at(start)[:1]:
                finding = log.corruption(Corruption(True, start + offset, block, log.sites.here()))
                if log.note(finding):
                    log.show([finding])

    def listing(self, tensor: torch.Tensor) -> None:
        self._guarded(self._list, tensor)

    def _list(self, tensor: torch.Tensor) -> None:
        if not torch._C._has_storage(tensor) or tensor.is_meta or tensor._python_dispatch:
            return
        for is_dead in self._arenas:
            if is_dead(_storage_start(tensor)):
                self._read_dead(is_dead, "tolist()", tensor)
        self._unwritten.listing(tensor)

    def _guarded(self, check: Callable[..., Any], *args: Any) -> Any:
        """Run part of a check. The program goes on as it would have if PyTorch refuses a scan."""
        with self._lock, dispatch.unobserved():
            try:
                return check(*args)
            except RuntimeError:
                self.failures += 1
                return None

    def _advance(self) -> None:
        self.scanner.collect()
        self._verdicts.advance()

    def _attend(self) -> None:
        self._advance()
        if (now := self._clock()) >= self._next_verdict:
            self._next_verdict = now + _SECONDS_BETWEEN_VERDICTS
            # A result that is still alive may yet be overwritten, as by loading a checkpoint.
            self._verdicts.settle(mark.read for mark in self._unwritten.marks.copy().values())

    def _report(self, read: Read) -> None:
        block = BlockInfo(
            0, 0, read.allocation.nbytes, framework=True, born_site=read.allocation.site
        )
        finding = self._wording.bad_read("uninitialised-read", block, read.site, reader=read.reader)
        for log in self._logs[-1:]:
            if log.note(finding):
                log.show([finding])

    def _read_dead(
        self, is_dead: Callable[[int], bool], reader: object, tensor: torch.Tensor
    ) -> None:
        reference = self._arenas.get(is_dead)
        if not (reference and (runtime := reference()) and tensor.numel()):
            return
        blocks = runtime.heap.reports.blocks_at(_storage_start(tensor))
        if blocks and all(block.fate != "live" for block in blocks):
            block, log = max(blocks, key=lambda each: each.died_step), runtime.log
            finding = log.bad_read("use-after-free", block, log.sites.here(), reader=str(reader))
            if log.note(finding):
                log.show([finding])


@functools.cache
def install() -> OperatorChecks:
    """Return the process's checks. Their kernels cost nothing in a thread that is not checked.

    Raises:
        ArenaError: This PyTorch cannot be checked. The message says why.
    """
    return OperatorChecks()
