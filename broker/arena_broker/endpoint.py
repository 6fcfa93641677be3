"""The broker's files: its two sockets, the lock that makes it the only one, and the holdings."""

from __future__ import annotations

import contextlib
import fcntl
import grp
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from arena_broker.errors import StartupError
from arena_proto import addresses


class Endpoint:
    """Claims a socket path, and clears what an earlier broker left there."""

    def __init__(self, path: Path, group: str | None) -> None:
        self.path = path
        self.link = addresses.link_path(path)
        self.holdings = path.with_name(path.name + ".held")
        self._gid = None if group is None else _group_id(group)
        self._prepare_directory(path.parent)
        # gRPC would take over a live socket without a word. The lock lasts as long as the process.
        lock = path.with_name(path.name + ".lock")
        self._lock = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another broker is already serving {path}") from None
        self.holdings.mkdir(0o700, exist_ok=True)
        for own in (lock, self.holdings):
            if own.lstat().st_uid != os.geteuid() or own.is_symlink():
                raise StartupError(f"{own} belongs to another user or is a link")
        for each in (self.path, self.link):
            if os.path.lexists(each) and not stat.S_ISSOCK(each.lstat().st_mode):
                raise StartupError(f"{each} exists and is not a socket")
        self.remove_sockets()

    def _prepare_directory(self, directory: Path) -> None:
        with contextlib.suppress(FileExistsError):
            directory.mkdir(0o700, parents=True)
            if self._gid is not None:
                os.chown(directory, -1, self._gid)
                directory.chmod(0o750)
        if reason := addresses.why_unsafe(directory):
            raise StartupError(f"the socket needs a safer directory: {reason}")

    @contextlib.contextmanager
    def binding(self, path: Path) -> Iterator[None]:
        """Give a socket that is bound inside the block its permissions, with no gap before."""
        before = os.umask(0o177)
        try:
            yield
        finally:
            os.umask(before)
        if self._gid is not None:
            os.chown(path, -1, self._gid)
            path.chmod(0o660)

    def bind_link(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with self.binding(self.link):
            listener.bind(str(self.link))
        listener.listen(socket.SOMAXCONN)
        return listener

    def remove_sockets(self) -> None:
        self.link.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise StartupError(f"there is no group called {group!r}") from None
