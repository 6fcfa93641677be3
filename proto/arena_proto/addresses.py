"""Where a broker's sockets are."""

from __future__ import annotations

import os
import stat
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

SYSTEM_DIRECTORY = Path("/run/arena-broker")

# For every channel to a broker.
GRPC_OPTIONS = [
    # With the global pool, a forked child would reuse its parent's connection, and a new channel
    # would inherit an old one's reconnection delay.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]

_LINK_SUFFIX = ".link"
_MAX_PATH_BYTES = 107 - len(_LINK_SUFFIX)  # sockaddr_un's limit


def socket_path(address: str | os.PathLike[str]) -> Path:
    """Return the absolute path in an address, which may start with ``unix://``."""
    text = os.fspath(address).removeprefix("unix://").removeprefix("unix:")
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a socket path")
    path = Path(os.path.abspath(text))
    if (length := len(os.fsencode(path))) > _MAX_PATH_BYTES:
        raise ValueError(
            f"the socket path is too long: {length} bytes, over {_MAX_PATH_BYTES}: {path}"
        )
    return path


def grpc_target(socket: Path) -> str:
    return f"unix://{urllib.parse.quote(os.fsencode(socket))}"


def link_path(socket: Path) -> Path:
    return socket.with_name(socket.name + _LINK_SUFFIX)


def user_directory(environ: Mapping[str, str]) -> Path:
    """Return where this user's brokers listen when given no socket."""
    if chosen := environ.get("ARENA_BROKER_DIR"):
        return Path(chosen)
    if runtime := environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "arena-broker")
    return Path(f"/tmp/arena-broker-{os.geteuid()}")


def socket_in(directory: Path, device_uuid: str) -> Path:
    return directory / f"{device_uuid}.sock"


def why_unsafe(directory: Path) -> str | None:
    """Say how another user could have put a socket in this directory, if one could."""
    trusted = (0, os.geteuid())
    found = directory.stat()
    if directory.lstat().st_uid not in trusted or found.st_uid not in trusted:
        return f"{directory} belongs to another user"
    if found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX:
        return f"any user can replace files in {directory}"
    return None
