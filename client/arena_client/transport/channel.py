"""One connection to one run of a broker."""

from __future__ import annotations

import array
import contextlib
import ctypes
import os
import socket
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from arena_client.transport.errors import NoAnswerError, to_exception
from arena_client.transport.forks import gate
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_proto import addresses, arena_pb2_grpc, limits, link_pb2

Reply = TypeVar("Reply")
Packet = TypeVar("Packet", bound=Message)

_MOST_DESCRIPTORS = 3  # in one packet: an arena's notices, lock and counters
_TO_OPEN = 12  # descriptors: gRPC's own, and then the arena's
_NO_DESCRIPTORS = "this process has no file descriptors left; raise `ulimit -n`"


def open_link(path: Path, timeout: float) -> socket.socket:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.settimeout(timeout)
    try:
        link.connect(os.fspath(addresses.link_path(path)))
    except OSError as error:
        link.close()
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            raise BrokerUnavailableError(
                f"no broker is listening at {path}; start one with `arena-broker`, or use spawn()"
            ) from None
        if isinstance(error, PermissionError):
            raise BrokerUnavailableError(
                f"cannot reach the broker at {path}: {error}; this user may not connect, since the "
                "broker admits only its owner and its --group"
            ) from None
        raise BrokerUnavailableError(f"cannot reach the broker at {path}: {error}") from None
    return link


def method_for(reply: type) -> str:
    """Name the call that gives this reply. The protocol calls each reply ``<method>Response``."""
    return reply.__name__.removesuffix("Response")


def _require_descriptors(count: int) -> None:
    """Short of descriptors, gRPC aborts the process, or reports that the broker has gone."""
    try:
        with contextlib.ExitStack() as trial:
            for _ in range(count):
                trial.enter_context(socket.socket(socket.AF_UNIX))
    except OSError:
        raise ArenaError(_NO_DESCRIPTORS) from None


def _leak(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _came_from_wait(error: BaseException) -> bool:
    """Whether gRPC was waiting for a reply, and so held none of its locks.

    It never releases such a call, which keeps its connection open until the process ends.
    """
    frames = traceback.walk_tb(error.__traceback__)
    return any("completion_queue" in frame.f_code.co_filename for frame, _ in frames)


class Channel:
    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self.notices: socket.socket | None = None
        self._link_lock = threading.RLock()
        self._stubs: dict[bool, tuple[grpc.Channel, Any]] = {}  # by whether for the main thread
        self._stubs_lock = threading.RLock()
        self._closed = False
        with gate:
            self._link = open_link(path, timeout)
            gate.watched.add(self)
            gate.callers.add(self)
        try:  # outside the gate, so that a stopped broker holds up no fork
            greeting = self._receive(link_pb2.Greeting)[0]
            if greeting.refusal:
                raise ArenaError(f"the broker refused the connection: {greeting.refusal}")
        except BaseException:
            self.close()
            raise
        self.ticket, self.boot_id = greeting.ticket, greeting.boot_id

    def _gone(self) -> NoAnswerError:
        return NoAnswerError(f"the broker at {self.path} has gone away")

    def _stub(self, main: bool) -> Any:
        """The main thread has its own gRPC channel, because Ctrl-C can leave one locked."""
        with self._stubs_lock:
            if self._closed:
                raise self._gone()
            if main not in self._stubs:
                _require_descriptors(1 if self._stubs else _TO_OPEN)
                channel = grpc.insecure_channel(
                    addresses.grpc_target(self.path), addresses.GRPC_OPTIONS
                )
                stub = arena_pb2_grpc.ArenaServiceStub(channel)  # type: ignore[no-untyped-call]
                self._stubs[main] = channel, stub
            return self._stubs[main][1]

    def call(
        self,
        method: str,
        request: object,
        timeout: float | None,
        consume: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Make a call. ``consume`` reads a streamed reply."""
        main = threading.current_thread() is threading.main_thread()
        with gate:
            try:
                reply = getattr(self._stub(main), method)(request, timeout=timeout)
                try:
                    return consume(reply) if consume else reply
                finally:
                    if consume:
                        reply.cancel()
            except grpc.RpcError as failure:
                failure.__traceback__ = None  # a streaming call raises itself, which is a cycle
                error = to_exception(failure, self.path)
            except ValueError:
                if not self._closed:
                    raise
                error = self._gone()
            except ArenaError:
                raise
            except BaseException as interrupt:  # a signal has stopped waiting for this call
                if not _came_from_wait(interrupt):
                    _leak(self._stubs.pop(main, None))  # even closing it might hang
                raise
        try:
            raise error  # outside `except`, so that it refers to no gRPC object
        finally:
            del error  # breaks a cycle that would keep the callers' variables alive

    def fetch(self, request: link_pb2.Fetch) -> list[int]:
        """Return descriptors. The caller holds the fork gate until it has closed or kept them."""
        with self._link_lock:
            try:
                self._link.send(request.SerializeToString())
            except OSError:
                raise self._gone() from None
            while True:
                answer, fds = self._receive(link_pb2.Fetched)
                if answer.request == request:
                    break
                for late in fds:
                    os.close(late)
        if answer.error:
            raise BrokerUnavailableError(answer.error)
        if len(fds) < (_MOST_DESCRIPTORS if request.files else 1):
            for fd in fds:
                os.close(fd)
            raise ArenaError(_NO_DESCRIPTORS)
        return fds

    def _receive(self, kind: type[Packet]) -> tuple[Packet, list[int]]:
        fds = array.array("i")
        room = socket.CMSG_LEN(_MOST_DESCRIPTORS * fds.itemsize)
        try:  # socket.recv_fds drops its flags, so a program started meanwhile would inherit these
            packet, extras, _, _ = self._link.recvmsg(
                limits.PACKET_BYTES, room, socket.MSG_CMSG_CLOEXEC
            )
        except TimeoutError:
            raise NoAnswerError(f"the broker at {self.path} did not answer in time") from None
        except OSError:
            packet, extras = b"", []
        if not packet:
            raise self._gone()
        for _, _, data in extras:
            fds.frombytes(data)
        try:
            return kind.FromString(packet), list(fds)
        except DecodeError:
            for fd in fds:
                os.close(fd)
            raise NoAnswerError(f"what listens at {self.path} does not speak as a broker") from None

    def hang_up(self) -> None:
        with self._stubs_lock:
            channels = [channel for channel, _ in self._stubs.values()]
            self._stubs.clear()
        for channel in channels:
            channel.close()

    def end_calls(self) -> None:
        """Fail the calls in progress, and all later ones. The link stays open."""
        with gate:
            with self._stubs_lock:
                self._closed = True
            self.hang_up()

    def close(self) -> None:
        with gate:
            self.end_calls()
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)
            with self._link_lock:
                self._close_sockets()

    def disown(self) -> None:
        _leak(self)  # closing or collecting an inherited channel hangs the child
        self._close_sockets()

    def _close_sockets(self) -> None:
        self._link.close()
        if self.notices:
            self.notices.close()
