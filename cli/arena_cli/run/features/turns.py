"""``--turns``, and the safe points at which any job under ``run`` obeys ``arena-broker pause``.

The safe point is the first forward pass after an optimizer's step, when the gradients are usually
gone. Its hook is registered only while there is something to do, so a steady step pays nothing.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

from arena_cli.run.feature import Feature
from arena_client.frameworks.torch import cpu
from arena_client.memory import pausing, safe_points
from arena_client.runtime.lease import LeaseRuntime
from arena_client.runtime.turns import Use
from arena_core.errors import ArenaError, CaptureError
from arena_core.parsing import parse_seconds
from arena_core.sizes import MIB
from arena_proto.link_pb2 import Notice

_log = logging.getLogger("arena")

_HOST_ALLOWANCE = 4 * MIB  # importing libraries allocates a little, and needs no turn
_RETRY_SECONDS = 10.0  # after a swap has found no room for its copy
_ABOUT_GLOBAL_HOOKS = r"Using `torch\.compile\(module\)` when there are global hooks"
_TAKER = "ARENA_BROKER_TURNS_PID"  # tells a job's own subprocesses not to queue behind it


class TakingTurns(Feature):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        if options.turn_wait is not None and not options.turns:
            raise ValueError("--turn-wait needs --turns")
        if options.turns:
            safe_points.require_one_rank(os.environ)
        self._torch: Any = None
        self._hook: Any = None
        self._forward_is_seen = True
        self._arming = threading.RLock()
        self._start(takes_turns=bool(options.turns) and not _is_worker())

    def _start(self, *, takes_turns: bool) -> None:
        self._takes_turns = takes_turns
        self._runtimes: list[LeaseRuntime] = []
        self._taker: LeaseRuntime | None = None
        self._use = Use(None, self.options.turn_wait, on_admit=_mark_as_taker)
        self._thread = threading.main_thread()
        self._steps = 0
        self._armed_by_step = False
        self._not_before = 0.0

    @staticmethod
    def add_options(parser: argparse.ArgumentParser) -> None:
        for flag, way, text in [
            ("--turns", "idle", "take turns with jobs that do not fit beside this one"),
            ("--turns=idle", "idle", argparse.SUPPRESS),
            (
                "--turns=swap",
                "swap",
                "the same, but copy live tensors out too between turns; no other thread may use "
                "them",
            ),
        ]:
            parser.add_argument(flag, dest="turns", action="store_const", const=way, help=text)
        parser.add_argument(
            "--turn-wait",
            metavar="SECONDS",
            type=_seconds,
            help="raise an out-of-memory error after waiting this long for a turn (default: never)",
        )

    def arena_opened(self, runtime: LeaseRuntime) -> None:
        self._runtimes.append(runtime)
        runtime.session.claims.on_notice.append(self._hear)
        if not self._takes_turns:
            return
        # Two jobs that each took turns on two devices could each hold one, and wait for the other.
        on_host = runtime.device.host_addressable
        if self._taker and not self._taker.device.host_addressable:
            if not on_host:
                only = self._taker.device.name
                _log.warning("arena-broker run: turns are taken on %s only", only)
        elif not on_host or not self._torch or cpu.serves(runtime):
            self._take_turns_in(runtime)

    def _take_turns_in(self, runtime: LeaseRuntime | None) -> None:
        if before := self._taker:
            before.turns.remove(self._use)
            before.turns.give_up()
        self._taker = runtime and pausing.pausable(runtime, "take turns")
        if runtime:
            self._use.allowance = _HOST_ALLOWANCE if runtime.device.host_addressable else 0
            runtime.turns.add(self._use)

    def torch_imported(self, torch: Any) -> None:
        self._torch = torch
        if (taker := self._taker) and taker.device.host_addressable and not cpu.serves(taker):
            self._take_turns_in(None)  # its tensors will be on a GPU

    def forked(self) -> None:
        """A worker that queued behind its parent would never get a turn."""
        self._arming = threading.RLock()
        self._disarm()
        self._start(takes_turns=False)

    def step_ended(self) -> None:
        self._steps += 1
        self._thread = threading.current_thread()
        if self._taker:
            self._taker.turns.note_step()
        if not self._due():
            return
        if self._armed_by_step:  # the model is compiled whole, or is no module
            self._forward_is_seen = False
        if self._forward_is_seen:
            self._armed_by_step = True
            self._arm()
        else:
            self._safe_point()

    def _due(self) -> bool:
        if any(each.session.claims.asked_to_pause for each in self._runtimes):
            return True
        return bool(self._taker and self._taker.turns.due and time.monotonic() >= self._not_before)

    def _hear(self, notice: Notice) -> None:
        if notice.pause and self._torch and not self._steps:  # it may never have an optimizer
            self._arm()

    def _arm(self) -> None:
        with self._arming:
            if not self._hook:
                warnings.filterwarnings("ignore", _ABOUT_GLOBAL_HOOKS)
                register = self._torch.nn.modules.module.register_module_forward_pre_hook
                self._hook = register(self._before_forward)

    def _disarm(self) -> None:
        with self._arming:
            if self._hook:
                self._hook.remove()
            self._hook, self._armed_by_step = None, False

    def _before_forward(self, _module: object, _inputs: object) -> None:
        if not self._torch.compiler.is_compiling() and threading.current_thread() is self._thread:
            self._safe_point()

    def _safe_point(self) -> None:
        self._disarm()
        for runtime in reversed(self._runtimes):
            safe_points.obey_pause(runtime)
        if not (taker := self._taker) or not self._steps:
            return
        try:
            safe_points.give_way(taker, self.options.turn_wait, swap=self.options.turns == "swap")
        except CaptureError:
            pass
        except ArenaError as refusal:
            if not taker.turns.held:
                if self.options.turns == "idle" and not isinstance(refusal, TimeoutError):
                    _log.warning("arena-broker run: --turns=swap lets jobs share less memory")
                raise
            if not self._not_before:
                _log.warning("arena-broker run: this job keeps its turn for now: %s", refusal)
            self._not_before = time.monotonic() + _RETRY_SECONDS

    def notes(self) -> Sequence[str]:
        if self._taker and self._taker.turns.held and not self._steps:
            return ["--turns: no PyTorch optimizer stepped, so the whole program ran in one turn"]
        return ()


def _mark_as_taker() -> None:
    os.environ[_TAKER] = str(os.getpid())


def _is_worker() -> bool:
    """Whether a job has started this process, and may be holding the turn while it waits for it."""
    spawned = "--multiprocessing-fork" in sys.orig_argv
    return spawned or os.environ.get(_TAKER, str(os.getpid())) != str(os.getpid())


def _seconds(text: str) -> float:
    try:
        return parse_seconds(text, "the wait")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
