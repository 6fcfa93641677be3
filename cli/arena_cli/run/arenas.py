"""The arenas of one run: one for each device, opened when a framework first needs it.

Opening late leaves a program free to choose its GPU, set CUDA_VISIBLE_DEVICES, or fork.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import arena_client as ac
from arena_client.connecting import open_request
from arena_client.discovery import find_broker

if TYPE_CHECKING:
    from arena_cli.traces import Recorder

HOST = "host"


class NotServedError(ac.ArenaError):
    """The run was confined to another device."""


@dataclass
class Outcome:
    """One arena, and once it is closed, what became of it."""

    arena: ac.Arena
    private: bool
    trace: Path | None = None
    stats: ac.Stats | None = None
    findings: list[ac.Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class Arenas:
    """With a socket or a device there is one arena, and it is opened at once."""

    def __init__(
        self,
        environ: Mapping[str, str],
        *,
        socket: str | None,
        device: str | None,
        record: Path | None,
        **options: Any,
    ) -> None:
        open_request(mode="lease", quarantine=None, environ=environ, **options)  # checks them
        self._environ = environ
        self._options = options
        self._record = record
        self._opened: dict[str, Outcome] = {}
        self._recorders: dict[str, Recorder] = {}
        self._lock = threading.RLock()
        self._only: str | None = None
        self.forked = False
        os.register_at_fork(after_in_child=self._start_afresh)

        if socket or (device is None and (socket := environ.get("ARENA_BROKER_SOCKET"))):
            self._only = self._add(ac.connect(socket, **options), private=False).device
        elif device is not None:
            self._only = self.get(HOST if device == HOST else f"cuda:{int(device)}").device

    def _start_afresh(self) -> None:
        self._opened, self._recorders, self._record = {}, {}, None
        self._lock = threading.RLock()
        self.forked = True

    def require_served(self, *, on_gpu: bool) -> None:
        if self._only and on_gpu == (self._only == HOST):
            raise NotServedError(f"this run serves only {self._only}")

    def get(self, device: str) -> ac.Arena:
        """Return the arena for ``host`` or ``cuda:N``."""
        with self._lock:
            if device in self._opened:
                return self._opened[device].arena
            if self._only and (self.forked or device != self._only):
                raise NotServedError(f"this run serves only {self._only}, in its first process")
            name = device.removeprefix("cuda:")
            if self._environ.get("ARENA_BROKER_WAIT") or self._has_broker(name):
                return self._add(ac.connect(device=name, **self._options), private=False)
            return self._add(ac.spawn(name, **self._options), private=True)

    def _has_broker(self, device: str) -> bool:
        try:
            find_broker(self._environ, device)
        except ac.BrokerUnavailableError:
            return False
        return True

    def _add(self, arena: ac.Arena, *, private: bool) -> ac.Arena:
        outcome = Outcome(arena, private)
        if self._record:
            from arena_cli.traces import Recorder

            outcome.trace = _beside(self._record, arena.device) if self._opened else self._record
            try:
                self._recorders[arena.device] = Recorder(arena, outcome.trace)
            except BaseException:
                arena.close()
                raise
        self._opened[arena.device] = outcome
        return arena

    def open_now(self) -> list[ac.Arena]:
        return [each.arena for each in list(self._opened.values()) if each.arena._engine.usable]

    def close(self, peak_before_reset: Callable[[ac.Arena], int]) -> list[Outcome]:
        outcomes = list(self._opened.values())
        for outcome in outcomes:
            arena = outcome.arena
            with _noting_errors(outcome):
                stats = arena.stats()
                peak = max(stats.peak_live_bytes, peak_before_reset(arena))
                outcome.stats = replace(stats, peak_live_bytes=peak)
            if recorder := self._recorders.get(arena.device):
                with _noting_errors(outcome):
                    recorder.close()
            with _noting_errors(outcome):
                _close_quietly(arena)
            outcome.findings = arena.findings() if arena.debug else []
        if self._record and len(outcomes) > 1 and outcomes[0].arena.device == HOST:
            with _noting_errors(outcomes[0]):
                _give_the_gpu_the_named_file(self._record, *outcomes[:2])
        return outcomes


@contextlib.contextmanager
def _noting_errors(outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except (ac.ArenaError, OSError) as error:
        outcome.errors.append(str(error))


def _close_quietly(arena: ac.Arena) -> None:
    """Close without raising or logging findings, which the summary lists."""

    def is_not_a_finding(record: logging.LogRecord) -> bool:
        return not any(isinstance(each, ac.Finding) for each in record.args or ())

    log = logging.getLogger("arena")
    log.addFilter(is_not_a_finding)
    try:
        with contextlib.suppress(ac.CorruptionError):
            arena.close()
    finally:
        log.removeFilter(is_not_a_finding)


def _beside(path: Path, device: str) -> Path:
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}-{device.replace(':', '')}{dot}{suffixes}")


def _give_the_gpu_the_named_file(named: Path, host: Outcome, gpu: Outcome) -> None:
    """A GPU job imports NumPy first, but it is the GPU's trace that its user asked for."""
    assert gpu.trace
    if named.is_file():
        host.trace = named.replace(_beside(named, HOST))
        gpu.trace = gpu.trace.replace(named)
