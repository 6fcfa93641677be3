"""The arenas of one process: one for each device, opened when a framework first needs it.

Opening late leaves a program free to choose its GPU, set CUDA_VISIBLE_DEVICES, or fork. Arenas that
the program opens itself are watched too, so that their findings count.
"""

from __future__ import annotations

import argparse
import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import arena_client as ac
from arena_cli.run.feature import Feature
from arena_cli.run.identity import beside, is_stream
from arena_cli.run.outcomes import Outcome, Watch
from arena_cli.run.workspace import Workspace
from arena_client import connecting
from arena_client.arena import runtime_of
from arena_client.runtime.lease import LeaseRuntime
from arena_client.transport.discovery import find_broker

HOST = "host"


def arena_options(
    options: argparse.Namespace, features: Sequence[Feature], environ: Mapping[str, str]
) -> dict[str, Any]:
    """Return the keywords for ``connect``, or refuse bad ones before the program starts."""
    chosen = {name: getattr(options, name) for name in ("name", "quota", "poison", "debug")}
    for feature in features:
        chosen.update(feature.arena_options())
    connecting.open_request(mode="lease", environ=environ, **{"quarantine": None, **chosen})
    return chosen


class Arenas:
    """With a socket or a device there is only one arena.

    Attributes:
        record: The name of this process's trace, if it is to have one.
        left_alone: Whether this is a forked child that the run does not follow.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        environ: Mapping[str, str],
        features: Sequence[Feature],
        workspace: Workspace | None,
        *,
        found: Callable[[ac.Finding], None],
        opened: Callable[[], None],
    ) -> None:
        self.record: Path | None = None
        self.left_alone = False
        self._options = arena_options(options, features, environ)
        self._environ = environ
        self._features = features
        self._workspace = workspace
        self._found, self._on_open = found, opened
        self._opened: dict[str, ac.Arena] = {}
        self._watches: list[Watch] = []
        self._opening: int | None = None  # the thread that is opening one of the run's arenas
        self._lock = threading.RLock()
        self._socket: str | None = options.socket
        self._only: str | None = None
        if options.device is not None:
            self._only = HOST if options.device == HOST else f"cuda:{int(options.device)}"

    def start(self, *, at_once: bool) -> None:
        """Open the arena on a named socket, whose device is not known until then.

        With ``at_once``, open that of a named device too, so that an error comes early.
        """
        if self._socket:
            self._only = self._open(HOST).device
        elif self._only and at_once:
            self._get(self._only)
        connecting.watchers.append(self._watch_own)

    def forked(self, *, followed: bool) -> bool:
        """Forget the parent's arenas, and return whether one of them was on the host."""
        on_host = HOST in self._opened
        self._opened, self._watches, self._opening = {}, [], None
        self._lock = threading.RLock()
        self.record, self.left_alone = None, not followed
        return on_host

    def require_served(self, *, on_gpu: bool) -> None:
        if self._only and on_gpu == (self._only == HOST):
            raise ac.ArenaError(f"this run serves only {self._only}")

    def runtime(self, device: str) -> LeaseRuntime:
        """Return the runtime for ``host`` or ``cuda:N``."""
        runtime = runtime_of(self._get(device))
        assert isinstance(runtime, LeaseRuntime)
        return runtime

    def open_now(self) -> list[LeaseRuntime]:
        opened = map(self.runtime, list(self._opened))
        return [runtime for runtime in opened if runtime.heap.usable]

    def _get(self, device: str) -> ac.Arena:
        if arena := self._opened.get(device):
            return arena
        with self._lock:
            if self._only and (self.left_alone or device != self._only):
                where = ", in its first process" if self.left_alone else ""
                raise ac.ArenaError(f"this run serves only {self._only}{where}")
            return self._opened.get(device) or self._open(device)

    def _open(self, device: str) -> ac.Arena:
        self._opening = threading.get_ident()
        try:
            arena, private = self._connect(device.removeprefix("cuda:"))
        finally:
            self._opening = None
        if not self.left_alone:
            self._watch(arena, "a private broker" if private else arena.address, bool(self.record))
        self._opened[arena.device] = arena
        for feature in self._features:
            feature.arena_opened(self.runtime(arena.device))
        return arena

    def _connect(self, device: str) -> tuple[ac.Arena, bool]:
        """Return a new arena, and whether its broker is private."""
        if self._socket:
            return ac.connect(self._socket, **self._options), False
        if self._environ.get("ARENA_BROKER_WAIT") or self._has_broker(device):
            return ac.connect(device=device, **self._options), False
        if self._workspace:
            return ac.connect(self._workspace.broker(device), **self._options), True
        return ac.spawn(device, **self._options), True

    def _has_broker(self, device: str) -> bool:
        with contextlib.suppress(ac.BrokerUnavailableError):
            return bool(find_broker(self._environ, device))
        return False

    def _watch_own(self, arena: ac.Arena) -> None:
        if self.left_alone or self._opening == threading.get_ident():
            return
        with self._lock:
            recordable = self.record is not None and arena.mode == "lease"
            record = recordable and not any(o.trace and not o.broker for o in self.outcomes())
            if arena.debug or record:
                self._watch(arena, None, record)
            for feature in self._features:
                feature.own_arena_opened(runtime_of(arena))

    def _watch(self, arena: ac.Arena, broker: str | None, record: bool) -> None:
        watch = Watch(runtime_of(arena), broker, self._found)
        if record and self.record:
            from arena_cli.traces import Recorder

            taken = any(each.trace for each in self.outcomes())
            label = arena.device if broker else "own"
            watch.outcome.trace = beside(self.record, label) if taken else self.record
            try:
                watch.recorder = Recorder(arena, watch.outcome.trace)
            except BaseException:
                arena.close()
                raise
        self._watches.append(watch)
        if broker or record or len(self._watches) == 1:
            self._on_open()

    def outcomes(self) -> list[Outcome]:
        return [watch.outcome for watch in self._watches]

    def conclude(self) -> list[Outcome]:
        """Take the final figures and findings, and finish the traces.

        The arenas stay open until the process ends, since ``__del__`` methods and daemon threads
        may still allocate. Brokers clean up after a process that has gone.
        """
        record, self.record = self.record, None
        for watch in self._watches.copy():
            watch.conclude()
        if record:
            give_name_to_main_trace(record, self.outcomes())
        return self.outcomes()


def give_name_to_main_trace(named: Path, outcomes: Sequence[Outcome]) -> None:
    """The host arena opens first, but --record FILE means the program's own arena, or the GPU's."""
    traced = [each for each in outcomes if each.trace and each.trace.is_file()]
    main = max(traced, key=lambda each: (not each.broker, each.device != HOST), default=None)
    if not main or not main.trace or main.trace == named or is_stream(named):
        return
    try:
        for each in traced:
            if each.trace == named:
                each.trace = named.replace(beside(named, each.device))
        main.trace = main.trace.replace(named)
    except OSError as error:
        main.errors.append(str(error))
