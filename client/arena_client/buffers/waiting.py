"""Waits for a buffer's next version.

The wait is on a socket that the broker closes (``Watch`` in link.proto), and not in a call. It
holds no lock, so forks and other threads' calls go on.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import socket
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from arena_client.buffers.entries import as_version, broker_too_old
from arena_client.buffers.mapped import MappedBuffer
from arena_client.runtime.base import Runtime
from arena_client.transport.channel import Channel
from arena_client.transport.errors import NoAnswerError, NotFoundError
from arena_client.transport.forks import gate
from arena_client.transport.session import Acquired
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_core.interrupts import interruptible
from arena_proto import arena_pb2 as pb
from arena_proto import limits, link_pb2

T = TypeVar("T")
Check = Callable[[Acquired[pb.AttachResponse]], None]

_LONGEST_SLEEP_SECONDS = 1e6  # a socket takes no infinite timeout


class VersionTimeoutError(ArenaError, TimeoutError):
    pass


class _NotNewerError(ArenaError):
    pass


class Wait(Generic[T]):
    """One wait for a version. ``finish`` runs it, and ``aio`` runs its steps on an event loop.

    ``take`` attaches the current version, and calls the check that it is given before mapping it.

    Attributes:
        watch: After an ``attempt`` that gave None, it becomes readable when another is due.
    """

    watch: socket.socket

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        newer_than: int,
        timeout: float | None,
        take: Callable[[Check], T],
    ) -> None:
        self._runtime = runtime
        self._name = limits.check_name(name, "a buffer's name")
        self._newer_than = as_version(newer_than, "newer_than")
        self._timeout = _as_seconds(timeout)
        self._deadline = time.monotonic() + self._timeout
        self._take = take
        self._cleanup = contextlib.ExitStack()

    @property
    def seconds_left(self) -> float:
        return min(max(self._deadline - time.monotonic(), 0), _LONGEST_SLEEP_SECONDS)

    def finish(self) -> T:
        with contextlib.closing(self):
            while (result := self.attempt()) is None:
                self.watch.settimeout(self.seconds_left)
                with contextlib.suppress(TimeoutError, BlockingIOError):
                    interruptible(self.watch.recv, 1)
        return result

    def attempt(self) -> T | None:
        """Take a version that is new enough, or else start watching for one."""
        while True:
            channel = self._runtime.session.channel
            with contextlib.suppress(NoAnswerError):  # `take` then waits for the next broker
                if (current := self._open_watch(channel)) <= self._threshold(channel):
                    break
            with contextlib.suppress(NotFoundError, _NotNewerError):  # the name changed meanwhile
                return self._take(self._check)
        if self.seconds_left:
            return None
        found = f"the newest is {current}" if current else "nothing is published under that name"
        raise VersionTimeoutError(
            f"buffer {self._name!r} had no version newer than {self._newer_than} within "
            f"{self._timeout:g} s; {found}"
        )

    def close(self) -> None:
        self._cleanup.close()

    def _threshold(self, channel: Channel) -> int:
        """Return the number to exceed. A broker that has lost its record starts again at 1, but
        all of its versions are newer than one that was attached under an earlier broker."""
        sources = {
            each.boot_id
            for each in self._runtime.resources.attachments.copy()
            if isinstance(each, MappedBuffer)
            and (each.name, each.version) == (self._name, self._newer_than)
        }
        return 0 if sources and channel.boot_id not in sources else self._newer_than

    def _check(self, acquired: Acquired[pb.AttachResponse]) -> None:
        if acquired.reply.version <= self._threshold(acquired.channel):
            raise _NotNewerError

    def _open_watch(self, channel: Channel) -> int:
        """Replace the watch, and return the current version, or 0 if there is none."""
        self.close()
        runtime = self._runtime
        runtime.require_open()
        request = link_pb2.Watch(name=self._name, newer_than=self._threshold(channel))
        try:
            with gate:
                (fd,) = channel.fetch(link_pb2.Fetch(watch=request))
                self.watch = self._cleanup.enter_context(socket.socket(fileno=fd))
        except NoAnswerError:
            raise
        except BrokerUnavailableError as refusal:
            if runtime.session.call(pb.ListBuffersRequest(), pb.ListBuffersResponse).numbered:
                raise ArenaError(str(refusal)) from None
            raise broker_too_old(runtime, "refreshing or waiting for a version") from None
        self._cleanup.callback(self._unregister)
        runtime.resources.on_close.append(self._wake)
        current = link_pb2.Watching.FromString(self.watch.recv(limits.PACKET_BYTES)).version
        if not runtime.life.open:
            runtime.life.raise_failure()
            raise ArenaError("the arena is closed")
        return current

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self.watch.shutdown(socket.SHUT_RDWR)

    def _unregister(self) -> None:
        self._wake()  # ends the watch even if a forked child has a copy of the socket
        with contextlib.suppress(ValueError):  # closing the arena has removed it
            self._runtime.resources.on_close.remove(self._wake)


def _as_seconds(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be seconds or None, not {type(timeout).__name__}")
    if not float(timeout) >= 0:
        raise ValueError(f"timeout must be zero or more seconds, got {timeout}")
    return float(timeout)
