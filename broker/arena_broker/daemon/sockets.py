"""The broker's files: its two sockets, the lock that makes it the only one, and the journals."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import grp
import os
import shutil
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

import grpc

from arena_broker import logs
from arena_broker.errors import StartupError
from arena_proto import addresses


class Sockets:
    """Claims a socket path, and clears what an earlier broker left there."""

    def __init__(self, path: Path, group: str | None) -> None:
        self.path = path
        self.link = addresses.link_path(path)
        self.journals = path.with_name(path.name + ".held")
        self.versions = path.with_name(path.name + ".versions")
        self._bound: dict[Path, tuple[int, int] | None] = {}  # this broker's sockets
        self._gid = None if group is None else _group_id(group)
        self._prepare_directory(path.parent)
        # gRPC would silently replace a live socket, so a lock is held until this process ends.
        lock = path.with_name(path.name + ".lock")
        for own in (lock, self.journals, self.versions):
            _require_own(own)
        self._lock = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"another broker is already serving {path}") from None
        self.journals.mkdir(0o700, exist_ok=True)
        for own in (lock, self.journals):
            _require_own(own)  # again, now that they exist
        for each in (self.path, self.link):
            if os.path.lexists(each) and not stat.S_ISSOCK(each.lstat().st_mode):
                raise StartupError(f"{each} exists and is not a socket")
        if _is_listening(self.link):  # a cleaner of old files may have deleted its lock
            raise StartupError(f"another broker is already serving {path}")
        for stale in (self.link, self.path):
            stale.unlink(missing_ok=True)

    def _prepare_directory(self, directory: Path) -> None:
        _refuse_planted(directory)
        with contextlib.suppress(FileExistsError):
            directory.mkdir(0o700, parents=True)
            if self._gid is not None:
                os.chown(directory, -1, self._gid)
                directory.chmod(0o750)
        _refuse_planted(directory)
        if reason := addresses.why_unsafe(directory):
            raise StartupError(f"the socket needs a safer directory: {reason}")
        found = directory.stat()
        if found.st_mode & stat.S_IWGRP and not found.st_mode & stat.S_ISVTX:
            logs.warning("directory", f"group {found.st_gid} can replace the socket in {directory}")
        may_enter = stat.S_IXGRP if found.st_gid == self._gid else stat.S_IXOTH
        if self._gid is not None and not found.st_mode & may_enter:
            logs.warning("directory", f"group {self._gid} cannot enter {directory} to connect")

    @contextlib.contextmanager
    def _binding(self, path: Path) -> Iterator[None]:
        """Let the block bind a socket that only the owner can use, and then admit the group."""
        before = os.umask(0o177)
        try:
            yield
        finally:
            os.umask(before)
        self._bound[path] = _identity(path)
        if self._gid is not None:
            os.chown(path, -1, self._gid)
            path.chmod(0o660)

    def bind_grpc(self, server: grpc.aio.Server) -> None:
        with self._binding(self.path):
            try:
                server.add_insecure_port(addresses.grpc_target(self.path))
            except RuntimeError as error:
                raise StartupError(f"cannot listen on {self.path}") from error

    def bind_link(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with self._binding(self.link):
            listener.bind(str(self.link))
        listener.listen(socket.SOMAXCONN)
        return listener

    @property
    def intact(self) -> bool:
        """Whether both paths still lead to this broker."""
        return all(_identity(path) == own for path, own in self._bound.items())

    @property
    def replaced(self) -> bool:
        """Whether either path now leads to another socket, such as a later broker's."""
        return any(_identity(path) not in (own, None) for path, own in self._bound.items())

    def remove_sockets(self) -> None:
        """Remove this broker's sockets, and none that has taken their place."""
        while self._bound:
            path, own = self._bound.popitem()
            if _identity(path) == own:
                path.unlink(missing_ok=True)

    def remove_all(self) -> None:
        """Remove a private broker's files and log, and their directory if that empties it."""
        shutil.rmtree(self.journals, ignore_errors=True)
        with contextlib.suppress(OSError):
            for suffix in (self.path.suffix + ".lock", ".log"):
                self.path.with_suffix(suffix).unlink(missing_ok=True)
            self.path.parent.rmdir()


def _identity(path: Path) -> tuple[int, int] | None:
    """A bound socket keeps its inode even once it is deleted, so no later file has the same."""
    try:
        found = path.lstat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _is_listening(link: Path) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.setblocking(False)
        return caller.connect_ex(str(link)) in (0, errno.EAGAIN)


def _require_own(path: Path) -> None:
    if os.path.lexists(path) and (path.lstat().st_uid != os.geteuid() or path.is_symlink()):
        raise StartupError(f"{path} belongs to another user or is a link")


def _refuse_planted(directory: Path) -> None:
    """Refuse a path through another user's entry in a world-writable directory such as /tmp."""
    for each in {directory, *directory.parents, *Path(os.path.realpath(directory)).parents}:
        foreign = os.path.lexists(each) and each.lstat().st_uid not in (0, os.geteuid())
        if foreign and each != each.parent and each.parent.stat().st_mode & stat.S_IWOTH:
            raise StartupError(
                f"the socket needs a safer directory: {each} belongs to another user"
            )


def _group_id(group: str) -> int:
    try:
        gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise StartupError(f"there is no group called {group!r}") from None
    if gid >= (1 << 32) - 1:
        raise StartupError(f"--group {group} is too large to be a group's number")
    if os.geteuid() and gid not in (os.getegid(), *os.getgroups()):
        raise StartupError(f"--group {group}: the broker's user is not in that group")
    return gid
