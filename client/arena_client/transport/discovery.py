"""Finds the broker for this process's device when no address is given."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from arena_client.transport.channel import open_link
from arena_client.transport.forks import gate
from arena_core.devices import open_device
from arena_core.errors import BrokerUnavailableError, DeviceError
from arena_proto import addresses

_LONGEST_TEMPORARY_DIRECTORY = 60  # leaves room for a private broker's folder and socket


def find_broker(environ: Mapping[str, str], device: str | int | None = None) -> Path:
    """Return the socket of the broker for ``device``, or for the GPU that this process is on.

    With no broker for any GPU, or no visible GPU, that is the host's broker.
    """
    if device is None and (given := environ.get("ARENA_BROKER_SOCKET")):
        return addresses.socket_path(given)
    running, notes = brokers(environ), []
    uuid = "host"
    if device is not None:
        uuid = open_device(device).uuid
    elif running.keys() - {"host"}:  # only then is it worth starting CUDA
        try:
            uuid = _own_gpu(environ)
        except DeviceError as error:
            notes.append(f"this process can use no GPU, because {error}")
    if uuid in running:
        return running[uuid]

    directories = _directories(environ)
    if running:
        notes.insert(0, f"there are brokers for {', '.join(sorted(running))}")
    for directory in directories:
        if os.path.isdir(directory) and not os.access(directory, os.R_OK | os.X_OK):
            notes.append(f"this user may not look in {directory}")
    wanted = f" for {uuid}" if running or device is not None else ""
    problem = f"no broker{wanted} is listening in {' or '.join(map(str, directories))}"
    raise BrokerUnavailableError(
        "; ".join([problem, *notes, "start one with `arena-broker`, or use spawn()"])
    )


def brokers(environ: Mapping[str, str]) -> dict[str, Path]:
    """Return the sockets of the running brokers, by their device's UUID."""
    found: dict[str, Path] = {}
    for directory in _directories(environ):
        if not os.path.isdir(directory):  # unlike Path.is_dir, false under another user's folder
            continue
        # Any user can make a directory in /tmp. A directory set by the operator is trusted.
        if directory.parent == Path("/tmp") and (reason := addresses.why_unsafe(directory)):
            raise BrokerUnavailableError(f"not looking for a broker there, because {reason}")
        for path in sorted((*directory.glob("host.sock"), *directory.glob("GPU-*.sock"))):
            if path.stem not in found and is_listening(path):
                found[path.stem] = addresses.socket_path(path)
    return found


def make_private_directory(environ: Mapping[str, str]) -> Path:
    """Make a folder for private brokers, which ``private_brokers`` finds and clients do not."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_DIRECTORY
    return Path(tempfile.mkdtemp(prefix=_private_prefix(environ), dir=None if short else "/tmp"))


def private_brokers(environ: Mapping[str, str]) -> list[Path]:
    """Return the sockets of this user's private brokers that share this ARENA_BROKER_DIR."""
    found: list[Path] = []
    for parent in {Path("/tmp"), Path(tempfile.gettempdir())}:
        for directory in parent.glob(f"{_private_prefix(environ)}*"):
            with contextlib.suppress(OSError):  # its broker has just stopped
                if directory.lstat().st_uid == os.geteuid():
                    found += filter(is_listening, directory.glob("*.sock"))
    return sorted(found)


def _private_prefix(environ: Mapping[str, str]) -> str:
    return f"arena-{zlib.crc32(os.fsencode(environ.get('ARENA_BROKER_DIR', ''))) >> 8:06x}-"


def _directories(environ: Mapping[str, str]) -> list[Path]:
    own = addresses.user_directory(environ)
    return [own] if environ.get("ARENA_BROKER_DIR") else [own, addresses.SYSTEM_DIRECTORY]


def is_listening(path: Path) -> bool:
    try:
        with gate, open_link(path, timeout=1.0):
            return True
    except BrokerUnavailableError as error:
        # A broker that is busy or another user's still counts. connect() reports the problem.
        return isinstance(error.__context__, PermissionError | BlockingIOError | TimeoutError)


def _own_gpu(environ: Mapping[str, str]) -> str:
    """Return the UUID of the GPU that this process has chosen, or that its local rank implies."""
    from arena_core.devices.cuda.driver import Driver

    driver = Driver()
    if not (uuids := driver.uuids()):
        raise DeviceError("the NVIDIA driver sees no GPU")
    torch = sys.modules.get("torch")
    chosen = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    if not chosen and int(driver("cuCtxGetCurrent")):
        chosen = int(driver("cuCtxGetDevice"))
    # A process that has chosen no GPU also reports GPU 0, so LOCAL_RANK overrides a 0.
    rank = environ.get("LOCAL_RANK", "")
    return uuids[chosen or (int(rank) % len(uuids) if rank.isdecimal() else 0)]
