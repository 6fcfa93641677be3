"""The arenas of one run: one for each device, opened when a framework first needs it.

Opening late leaves a program free to choose its GPU, set CUDA_VISIBLE_DEVICES, or fork. Arenas that
the program opens itself are watched too, so that their findings count.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import arena_client as ac
from arena_cli.run.feature import Feature
from arena_client import connecting
from arena_client.arena import runtime_of
from arena_client.frameworks.torch import cpu
from arena_client.runtime.lease import LeaseRuntime
from arena_client.transport.discovery import find_broker
from arena_core.sizes import MIB

if TYPE_CHECKING:
    from arena_cli.traces import Recorder

HOST = "host"

# Correct programs keep each step's loss or predictions as CPU tensors, or fill a replay buffer.
_LEAST_LEAK_PER_STEP = MIB


@dataclass
class Outcome:
    """One arena, and once the program has ended, its figures and findings."""

    arena: ac.Arena
    private: bool
    programs_own: bool = False
    recorder: Recorder | None = None
    trace: Path | None = None
    stats: ac.Stats | None = None
    findings: list[ac.Finding] = field(default_factory=list)
    slow_growth: list[ac.Finding] = field(default_factory=list)  # shown, but not findings
    errors: list[str] = field(default_factory=list)


class Arenas:
    """With a socket or a device there is one arena, and it is opened at once."""

    def __init__(
        self,
        environ: Mapping[str, str],
        features: Sequence[Feature],
        *,
        socket: str | None,
        device: str | None,
        record: Path | None,
        **options: Any,
    ) -> None:
        options["quarantine"] = None
        for feature in features:
            options.update(feature.arena_options())
        # Bad options are refused before the program starts.
        connecting.open_request(mode="lease", environ=environ, **options)
        self._environ = environ
        self._features = features
        self._options = options
        self._record = record
        self._opened: dict[str, Outcome] = {}
        self._programs_own: list[Outcome] = []
        self._opening: int | None = None  # the thread that is opening one of the run's arenas
        self._lock = threading.RLock()
        self._only: str | None = None
        self.forked = False
        os.register_at_fork(after_in_child=self._start_afresh)

        if socket or (device is None and (socket := environ.get("ARENA_BROKER_SOCKET"))):
            self._only = self._add(ac.connect(socket, **options), private=False).device
        elif device is not None:
            self._only = self._get(HOST if device == HOST else f"cuda:{int(device)}").device

        connecting.watchers.append(self._watch)

    def _watch(self, arena: ac.Arena) -> None:
        if self.forked or self._opening == threading.get_ident():
            return
        with self._lock:
            outcome = Outcome(arena, private=False, programs_own=True)
            first = not any(each.recorder for each in self._programs_own)
            if self._record and first and arena.mode == "lease":
                self._start_recording(outcome, "own")
            if arena.debug or outcome.recorder:
                runtime_of(arena).log.quiet = True
                self._programs_own.append(outcome)
            for feature in self._features:
                feature.own_arena_opened(runtime_of(arena))

    def _start_afresh(self) -> None:
        self._opened, self._programs_own, self._record = {}, [], None
        self._lock = threading.RLock()
        self.forked = True
        for feature in self._features:
            feature.forked()

    def require_served(self, *, on_gpu: bool) -> None:
        if self._only and on_gpu == (self._only == HOST):
            raise ac.ArenaError(f"this run serves only {self._only}")

    def runtime(self, device: str) -> LeaseRuntime:
        runtime = runtime_of(self._get(device))
        assert isinstance(runtime, LeaseRuntime)
        return runtime

    def _get(self, device: str) -> ac.Arena:
        """Return the arena for ``host`` or ``cuda:N``."""
        if opened := self._opened.get(device):
            return opened.arena
        with self._lock:
            if device in self._opened:
                return self._opened[device].arena
            if self._only and (self.forked or device != self._only):
                raise ac.ArenaError(f"this run serves only {self._only}, in its first process")
            name = device.removeprefix("cuda:")
            self._opening = threading.get_ident()
            try:
                if self._environ.get("ARENA_BROKER_WAIT") or self._has_broker(name):
                    return self._add(ac.connect(device=name, **self._options), private=False)
                return self._add(ac.spawn(name, **self._options), private=True)
            finally:
                self._opening = None

    def _has_broker(self, device: str) -> bool:
        try:
            find_broker(self._environ, device)
        except ac.BrokerUnavailableError:
            return False
        return True

    def _add(self, arena: ac.Arena, *, private: bool) -> ac.Arena:
        outcome = Outcome(arena, private)
        runtime_of(arena).log.quiet = True  # the summary lists its findings
        self._start_recording(outcome, arena.device)
        self._opened[arena.device] = outcome
        for feature in self._features:
            feature.arena_opened(self.runtime(arena.device))
        return arena

    def _start_recording(self, outcome: Outcome, label: str) -> None:
        if not self._record:
            return
        from arena_cli.traces import Recorder

        taken = any(each.trace for each in self._outcomes())
        outcome.trace = _beside(self._record, label) if taken else self._record
        try:
            outcome.recorder = Recorder(outcome.arena, outcome.trace)
        except BaseException:
            outcome.arena.close()
            raise

    def _outcomes(self) -> list[Outcome]:
        return [*self._opened.values(), *self._programs_own]

    def open_now(self) -> list[LeaseRuntime]:
        opened = map(self.runtime, list(self._opened))
        return [runtime for runtime in opened if runtime.heap.usable]

    def conclude(self) -> list[Outcome]:
        """Take the final figures and findings, and finish the traces.

        The arenas stay open until the process ends, since ``__del__`` methods and daemon threads
        may still allocate. Brokers clean up after a process that has gone.
        """
        record, self._record = self._record, None
        outcomes = self._outcomes()
        for outcome in outcomes:
            arena = outcome.arena
            with _noting_errors(outcome):
                stats = arena.stats()
                peak = max(stats.peak_live_bytes, runtime_of(arena).peak_before_reset)
                outcome.stats = replace(stats, peak_live_bytes=peak)
            if outcome.recorder:
                with _noting_errors(outcome):
                    outcome.recorder.close()
            if arena.debug:
                # findings() returns what this raises. A closed arena was checked by close().
                with contextlib.suppress(ac.ArenaError):
                    arena.check()
                with _noting_errors(outcome):
                    _sort_findings(outcome)
        if record:
            with _noting_errors(outcomes[0]) if outcomes else contextlib.nullcontext():
                _give_the_named_file_to_the_main_trace(record, outcomes)
        return outcomes


@contextlib.contextmanager
def _noting_errors(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (ac.ArenaError, OSError) as error:
        # The program has had its own chance to learn that its arena was lost.
        if not (outcome.programs_own and isinstance(error, ac.ArenaError)):
            outcome.errors.append(str(error))


def _sort_findings(outcome: Outcome) -> None:
    """Keep slow growth of CPU tensors out of the findings, so that it does not fail the run."""
    places = cpu.allocating_places(runtime_of(outcome.arena))
    for finding in outcome.arena.findings():
        rate = finding.bytes_per_step
        slow = rate is not None and rate < _LEAST_LEAK_PER_STEP and finding.allocated in places
        (outcome.slow_growth if slow else outcome.findings).append(finding)


def _beside(path: Path, device: str) -> Path:
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}-{device.replace(':', '')}{dot}{suffixes}")


def _give_the_named_file_to_the_main_trace(named: Path, outcomes: list[Outcome]) -> None:
    """The host arena opens first, but --record FILE means the program's own arena, or the GPU's."""
    traced = [each for each in outcomes if each.trace]
    first = next((each for each in traced if each.trace == named), None)
    if not first or not named.is_file():
        return
    main = max(traced, key=lambda each: (each.programs_own, each.arena.device != HOST))
    if main is not first and main.trace:
        first.trace = named.replace(_beside(named, first.arena.device))
        main.trace = main.trace.replace(named)
