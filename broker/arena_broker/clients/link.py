"""The plain socket beside gRPC (proto/arena/v1/link.proto). It never blocks."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from google.protobuf.message import DecodeError, Message

from arena_broker import logs
from arena_broker.budget.descriptors import Descriptors
from arena_broker.errors import to_status
from arena_core import linux
from arena_core.errors import ArenaError
from arena_proto import limits, link_pb2

_SO_PEERPIDFD = 77  # Linux 6.5; unlike a pid, it works across PID namespaces
_UNCLAIMED_SECONDS = 60.0
_ACCEPT_PAUSE_SECONDS = 0.1

# Answers a Fetch: it is given a function that sends descriptors.
Answer = Callable[[link_pb2.Fetch, Callable[[Sequence[int]], None]], None]


class Link:
    """One client's connection, which carries descriptors and shows when the client has gone."""

    def __init__(self, connection: socket.socket, forget: Callable[[str], object]) -> None:
        self.ticket = secrets.token_urlsafe(24)
        self.answer: Answer | None = None  # None until the link is claimed
        self._on_end: Callable[[bool], None] = lambda _: None
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid, self.uid, _ = map(int, struct.unpack("iII", credentials))
        self._connection = connection
        self._forget = forget
        self._loop = asyncio.get_running_loop()
        self._notices: socket.socket | None = None
        self._expiry = self._loop.call_later(_UNCLAIMED_SECONDS, self.end)
        # A forked child may keep the socket open, so the process itself is watched as well.
        self._process = self._open_process()
        if self._process is not None:
            self._loop.add_reader(self._process, partial(self.end, process_ended=True))
        self._loop.add_reader(connection, self._serve)

    def _open_process(self) -> int | None:
        with contextlib.suppress(OSError):
            return self._connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
        with contextlib.suppress(OSError):
            return linux.pidfd_open(self.pid)
        return None

    def claim(self, answer: Answer, on_end: Callable[[bool], None]) -> None:
        """Give the link to an arena. When the link ends, ``on_end`` is told if its process did."""
        self.answer, self._on_end = answer, on_end
        self._expiry.cancel()

    def open_notices(self) -> socket.socket:
        """Return the client's end of the socket that carries notices."""
        if self._notices:
            raise ArenaError("this link's files have been fetched already")
        self._notices, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._notices.setblocking(False)
        self._notices.shutdown(socket.SHUT_RD)
        return theirs

    def ask_to_trim(self, nbytes: int) -> None:
        self.notify(link_pb2.Notice(trim_bytes=nbytes))

    def notify(self, notice: link_pb2.Notice) -> None:
        if self._notices:
            with contextlib.suppress(OSError):  # a suspended client's buffer is full of requests
                self._notices.send(notice.SerializeToString())

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        socket.send_fds(self._connection, [message.SerializeToString()], fds)

    def _serve(self) -> None:
        try:
            # recv() takes no descriptors, so the kernel closes any that the client sent.
            if not (packet := self._connection.recv(limits.PACKET_BYTES)):
                self.end()
                return
            try:
                request = link_pb2.Fetch.FromString(packet)
                if not self.answer:
                    raise ArenaError("give the ticket to OpenArena first")
                self.answer(request, partial(self.send, link_pb2.Fetched(request=request)))
            except DecodeError:
                self.send(link_pb2.Fetched(error="the packet is not a Fetch"))
            except (ConnectionError, BlockingIOError):
                raise
            except Exception as error:
                self.send(link_pb2.Fetched(request=request, error=to_status(error).details))
        except OSError:  # the client has gone, or is not reading its answers
            self.end()

    def end(self, process_ended: bool = False) -> None:
        if self._connection.fileno() < 0:
            return
        self._expiry.cancel()
        self._loop.remove_reader(self._connection)
        self._connection.close()
        if self._process is not None:
            self._loop.remove_reader(self._process)
            os.close(self._process)
        if self._notices:
            self._notices.close()
        self._forget(self.ticket)
        self._on_end(process_ended)


class Links:
    """Accepts connections, and keeps them until OpenArena claims them."""

    def __init__(self, listener: socket.socket, most: int, descriptors: Descriptors) -> None:
        self._listener = listener
        self._most = most
        self._descriptors = descriptors
        self._spare = socket.socket(socket.AF_UNIX)  # given up to accept a link, and refuse it
        self._boot_id = secrets.token_hex(8)
        self._links: dict[str, Link] = {}  # by ticket, oldest first
        self._loop = asyncio.get_running_loop()
        listener.setblocking(False)
        self._listen()

    def _listen(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            self._spare.close()
            connection, _ = self._listener.accept()
        except OSError as error:  # the system is short of something, so retrying at once would spin
            logs.warning("shortage", f"a connection could not be accepted: {error}")
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_ACCEPT_PAUSE_SECONDS, self._listen)
            return
        connection.setblocking(False)
        if refusal := self._refusal():
            with connection, contextlib.suppress(OSError):
                connection.send(link_pb2.Greeting(refusal=refusal).SerializeToString())
        else:
            self._greet(connection)
        with contextlib.suppress(OSError):
            self._spare = socket.socket(socket.AF_UNIX)

    def _refusal(self) -> str:
        if len(self._links) >= self._most and not self._make_room():
            return f"the limit of {self._most} connections is reached"
        unclaimed = sum(not link.answer for link in self._links.values())
        if not (self._descriptors.has_room_for_link(unclaimed) or self._make_room()):
            return str(self._descriptors.refusal("another connection"))
        return ""

    def _greet(self, connection: socket.socket) -> None:
        link = Link(connection, self._links.pop)
        self._links[link.ticket] = link
        try:
            link.send(link_pb2.Greeting(ticket=link.ticket, boot_id=self._boot_id))
        except OSError:
            link.end()

    def _make_room(self) -> bool:
        """If a process has several unclaimed links, end its oldest. Return whether one ended."""
        unclaimed = [link for link in self._links.values() if not link.answer]
        for pid, count in Counter(link.pid for link in unclaimed).most_common(1):
            if count > 1:
                next(link for link in unclaimed if link.pid == pid).end()
                return True
        return False

    def find(self, ticket: str) -> Link:
        link = self._links.get(ticket)
        if not link or link.answer:
            raise ValueError("the ticket is not that of an unclaimed link")
        return link
