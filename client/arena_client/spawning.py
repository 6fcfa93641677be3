"""Starts a private broker that goes when its caller does."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from arena_client.arena import Arena
from arena_client.connecting import connect
from arena_client.transport.forks import gate
from arena_core.errors import BrokerUnavailableError
from arena_core.sizes import parse_size

_START_SECONDS = 120.0  # it may make a CUDA context and probe handles
_LONGEST_DIRECTORY = 60  # leaves room for the socket's name

# A private broker takes only these from the environment. The rest describe a shared one.
_PASSED_ON = ("ARENA_BROKER_HANDLES", "ARENA_BROKER_ZERO", "ARENA_BROKER_HEADROOM")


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
    broker = _PrivateBroker(flags)
    try:
        broker.await_socket()
        arena = connect(broker.socket, **options)
    except BaseException:
        broker.stop()
        raise
    arena._tenancy.on_end = broker.stop
    return arena


class _PrivateBroker:
    def __init__(self, flags: list[str]) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_DIRECTORY
        self._directory = Path(tempfile.mkdtemp(prefix="arena-", dir=None if short else "/tmp"))
        self.socket = self._directory / "broker.sock"
        self._log = self._directory / "broker.log"
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_ON or not name.startswith("ARENA_BROKER_")
        }
        with gate, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "arena_broker",
                    "--private",
                    f"--socket={self.socket}",
                    *flags,
                ],
                stdin=subprocess.PIPE,  # it stops when this closes
                stdout=log,
                stderr=log,
                cwd=self._directory,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller to handle
            )
            gate.watched.add(self)

    def await_socket(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while " serving " not in (log := self._log.read_text(errors="replace")):
            if self._process.poll() is not None or time.monotonic() > deadline:
                lines = (self._log.read_text(errors="replace") or log).strip().splitlines()
                reason = lines[-1].removeprefix("arena-broker: ") if lines else "it said nothing"
                raise BrokerUnavailableError(f"the private broker did not start: {reason}")
            time.sleep(0.01)

    def stop(self) -> None:
        self._close_pipe()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3)
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._directory, ignore_errors=True)

    def disown(self) -> None:
        self._close_pipe()
        self._process.returncode = 0  # it is not this process's child to wait for

    def _close_pipe(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
