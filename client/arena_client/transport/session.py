"""An arena's standing with the broker: its token and its segments, across broker restarts."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from arena_client.transport.channel import Channel
from arena_client.transport.forks import gate
from arena_client.transport.status import NoAnswerError
from arena_core.devices.base import Segment
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_proto import arena_pb2 as pb
from arena_proto import link_pb2

_SLOWEST_BYTES_PER_SECOND = 50e6  # a deadline grows with the memory that a call touches


class Session:
    def __init__(self, path: Path, request: pb.OpenArenaRequest, timeout: float) -> None:
        self.path = path
        self.timeout = timeout
        self.rpcs = 0
        self.inherited = False
        self.lost: str | None = None  # why the arena is gone for good
        self.connected = threading.Event()
        self.leased: dict[int, int] = {}  # sizes by segment id
        self.attached: list[tuple[int, int]] = []
        self._request = request
        self._holdings = threading.RLock()  # keeps the two above still while they are declared
        self._unreturned: list[int] = []
        self._lock_file: BinaryIO | None = None
        gate.watched.add(self)
        self.channel = Channel(path, timeout)
        self.terms = self._open(self.channel, request)
        self.token = self.terms.token
        self.connected.set()

    def _open(self, channel: Channel, request: pb.OpenArenaRequest) -> pb.OpenArenaResponse:
        try:
            request.ticket = channel.ticket
            self.rpcs += 1
            # The broker may have a context to make and kernels to compile for an rpc arena.
            timeout = self.timeout + 30 * (request.mode == pb.MODE_RPC)
            terms: pb.OpenArenaResponse = channel.call("OpenArena", request, timeout)
            with gate:
                notices, lock, page = channel.fetch(link_pb2.Fetch(files=True))
                channel.notices = socket.socket(fileno=notices)
                before, self._lock_file = self._lock_file, open(lock, "rb", buffering=0)  # noqa: SIM115
                if before:
                    before.close()
                with open(page, "r+b", buffering=0):
                    self.page = mmap.mmap(page, 0)
            return terms
        except BaseException:
            channel.close()
            raise

    @property
    def page_address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.page))

    def resume(self) -> None:
        """Carry a leased arena over to a new broker, or raise."""
        channel = Channel(self.path, self.timeout)
        if channel.boot_id == self.channel.boot_id:
            channel.close()
            self.lost = f"the broker at {self.path} ended this arena and took its memory back"
            return
        with self._holdings:
            request = pb.OpenArenaRequest()
            request.CopyFrom(self._request)
            request.quota, request.poison = self.terms.quota, self.terms.poison
            request.debug = self.terms.debug
            request.resume.token = self.token
            request.resume.leased.extend(pb.Segment(id=i, size=n) for i, n in self.leased.items())
            request.resume.attached.extend(pb.Segment(id=i, size=n) for i, n in self.attached)
            terms = self._open(channel, request)
            if (terms.device.uuid, terms.handles) != (self.terms.device.uuid, self.terms.handles):
                channel.close()
                raise ArenaError("the new broker serves another device or kind of handle")
            self.channel, self._unreturned = channel, []
            self.connected.set()

    def call(
        self,
        method: str,
        request: Any,
        *,
        nbytes: int = 0,
        waits: bool = False,
        consume: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Call the broker about this arena.

        Args:
            method: Its name in arena.proto.
            request: A message, whose token is filled in, or an iterator of them.
            nbytes: How much memory the call may touch.
            waits: Whether it may wait for other clients' memory.
            consume: Reads a streamed reply.
        """
        self._await_broker(time.monotonic() + self.timeout)
        if hasattr(request, "token"):
            request.token = self.token
        timeout = self.timeout + nbytes / _SLOWEST_BYTES_PER_SECOND
        timeout += 3 * self.terms.trim_wait_seconds * waits
        self.rpcs += 1
        return self.channel.call(method, request, min(timeout, 1e6), consume)

    def _await_broker(self, deadline: float) -> None:
        while not (self.connected.is_set() or self.lost) and time.monotonic() < deadline:
            self.connected.wait(0.05)
        if self.lost:
            raise BrokerUnavailableError(self.lost)
        if not self.connected.is_set():
            raise BrokerUnavailableError(
                f"the broker at {self.path} has gone away, and none took its place within "
                f"{self.timeout:g} s"
            )

    @contextlib.contextmanager
    def acquire(self, method: str, request: Any, nbytes: int = 0) -> Iterator[tuple[Any, Segment]]:
        """Make a call that grants a segment, and give the reply and the segment, to be mapped.

        It rides out a restart of the broker. If the block raises, the segment is returned.
        """
        self._retry_unreturned()
        deadline = time.monotonic() + self.timeout
        with contextlib.ExitStack() as stack:
            while True:
                self._await_broker(deadline)
                try:
                    granted = stack.enter_context(self._acquire_once(method, request, nbytes))
                    break
                except NoAnswerError:
                    if time.monotonic() >= deadline:
                        raise
                    time.sleep(0.02)
            yield granted

    @contextlib.contextmanager
    def _acquire_once(
        self, method: str, request: Any, nbytes: int
    ) -> Iterator[tuple[Any, Segment]]:
        channel = self.channel
        reply = self.call(method, request, nbytes=nbytes, waits=True)
        with self._holdings:
            if channel is not self.channel:
                raise NoAnswerError(f"the broker at {self.path} was replaced during the call")
            if method == "LeaseSegment":
                self.leased[reply.segment.id] = reply.segment.size
            else:
                self.attached.append((reply.segment.id, reply.segment.size))
        try:
            with self.opened(reply.segment, channel) as segment:
                yield reply, segment
        except BaseException:
            self.give_back([reply.segment.id])
            raise

    @contextlib.contextmanager
    def opened(self, granted: pb.Segment, channel: Channel | None = None) -> Iterator[Segment]:
        if granted.kind != pb.HANDLE_KIND_FD:
            yield Segment(granted.id, granted.size, ipc_handle=granted.ipc_handle)
            return
        with gate:
            (fd,) = (channel or self.channel).fetch(link_pb2.Fetch(segment_id=granted.id))
            try:
                yield Segment(granted.id, granted.size, fd=fd)
            finally:
                os.close(fd)

    def forget(self, segment_ids: Sequence[int]) -> None:
        """Stop counting these segments as held, without telling the broker."""
        with self._holdings:
            for each in segment_ids:
                if self.leased.pop(each, None) is None:
                    entry = next((entry for entry in self.attached if entry[0] == each), None)
                    if entry:
                        self.attached.remove(entry)

    def give_back(self, segment_ids: Sequence[int]) -> None:
        """Return unmapped segments. It never raises: a new broker is told what is still held."""
        leased = [each for each in segment_ids if each in self.leased]
        self.forget(segment_ids)
        if not self._try_return(segment_ids):
            self._unreturned += leased

    def _retry_unreturned(self) -> None:
        waiting, self._unreturned = self._unreturned, []
        if not self._try_return(waiting):
            self._unreturned += waiting

    def _try_return(self, segment_ids: Sequence[int]) -> bool:
        """False if the broker may not have heard."""
        try:
            if segment_ids and self.connected.is_set():
                self.call("ReturnSegments", pb.ReturnSegmentsRequest(segment_ids=segment_ids))
        except ArenaError as error:
            return not isinstance(error, NoAnswerError)
        return True

    def end(self) -> None:
        self.connected.clear()
        self.channel.close()
        self._close_files()

    def disown(self) -> None:
        self.inherited = True
        self._close_files()

    def _close_files(self) -> None:
        if self._lock_file:
            self._lock_file.close()
        if hasattr(self, "page"):
            self.page.close()
