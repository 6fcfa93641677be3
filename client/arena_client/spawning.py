"""Starts a private broker that stops when its caller ends."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from arena_client.arena import Arena, runtime_of
from arena_client.connecting import connect
from arena_client.transport.discovery import make_private_directory
from arena_client.transport.forks import gate
from arena_core.children import with_search_paths
from arena_core.errors import BrokerUnavailableError
from arena_core.interrupts import uninterrupted
from arena_core.sizes import parse_size

_START_SECONDS = 120.0  # the broker may have to make a CUDA context and probe handles

# A private broker takes only these from the environment. The rest describe a shared one.
_PASSED_ON = ("ARENA_BROKER_HANDLES", "ARENA_BROKER_ZERO", "ARENA_BROKER_HEADROOM")


@uninterrupted
def spawn(device: int | str = "auto", capacity: int | str | None = None, **options: Any) -> Arena:
    """Start a private broker and open an arena on it. Others can join at ``arena.address``.

    The broker stops when this arena has closed, or when this process ends, however it ends.

    Args:
        device: A GPU's number, ``host``, or ``auto`` for GPU 0 if there is one.
        capacity: The broker's budget. By default a GPU's free memory, or 4/5 of the host's.
        options: As for ``connect``.
    """
    if "address" in options:
        raise TypeError("spawn() chooses the address; use connect() to join a broker")
    flags = [f"--device={device}"]
    if capacity is not None:
        flags.append(f"--capacity={parse_size(capacity, 'capacity')}")
    directory = make_private_directory(os.environ)
    try:
        broker = PrivateBroker(directory / "broker.sock", flags)
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    try:
        broker.await_serving()
        arena = connect(broker.socket, **options)
    except BaseException:
        broker.stop()
        raise
    runtime_of(arena).resources.on_end = broker.stop
    return arena


class PrivateBroker:
    """It stops when ``lifeline``, its standard input, ends. By default this object holds that."""

    def __init__(self, socket: Path, flags: list[str], lifeline: int = subprocess.PIPE) -> None:
        self.socket = socket
        self._directory = socket.parent
        self._log = socket.with_suffix(".log")
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_ON or not name.startswith("ARENA_BROKER_")
        }
        with gate, self._log.open("wb") as log:
            ready, theirs = os.pipe()
            self._ready = open(ready, "rb", buffering=0)  # noqa: SIM115
            own = ["--private", f"--socket={self.socket}", f"--ready-fd={theirs}"]
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "arena_broker", *own, *flags],
                    stdin=lifeline,
                    stdout=log,
                    stderr=log,
                    pass_fds=[theirs],
                    cwd=self._directory,
                    env=with_search_paths(environment),
                    start_new_session=True,  # Ctrl-C is for the caller to handle
                )
            finally:
                os.close(theirs)
            gate.watched.add(self)

    def await_serving(self) -> None:
        """Wait for the broker's word on the readiness pipe. If it exits first, the pipe closes."""
        with self._ready:
            answered = wait([self._ready.fileno()], _START_SECONDS)
            if (word := answered and self._ready.read(select.PIPE_BUF)) == b"\n":
                return
        lines = (word or self._log.read_bytes()).decode(errors="replace").strip().splitlines()
        reason = lines[-1].removeprefix("arena-broker: ") if lines else "it logged no reason"
        raise BrokerUnavailableError(f"the private broker did not start: {reason}")

    def stop(self) -> None:
        self._close_pipes()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def disown(self) -> None:
        self._close_pipes()
        self._process.returncode = 0  # it is not this process's child to wait for

    def _close_pipes(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        self._ready.close()
