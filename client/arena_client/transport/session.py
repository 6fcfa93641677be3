"""An arena's connection to its broker. It keeps the token and the segments across restarts."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar, cast

from arena_client.lifecycle import Event, Lifecycle, Link, Phase
from arena_client.transport.channel import Channel, Reply, method_for
from arena_client.transport.claims import Claims
from arena_client.transport.errors import NoAnswerError
from arena_client.transport.forks import gate
from arena_client.transport.held_segments import HeldSegments
from arena_core.devices.base import Segment
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_core.interrupts import interruptible
from arena_proto import arena_pb2 as pb
from arena_proto import link_pb2

_SLOWEST_BYTES_PER_SECOND = 50e6  # a deadline grows with the memory that a call touches
_POLL_SECONDS = 0.05
_OVERSLEPT_SECONDS = 0.5  # a deadline missed by more than this means that the process was stopped


Granting = TypeVar("Granting", pb.LeaseSegmentResponse, pb.BeginPublishResponse, pb.AttachResponse)


@dataclass(frozen=True)
class Acquired(Generic[Granting]):
    reply: Granting
    segment: Segment
    channel: Channel  # to the broker that made it


class Session:
    """Makes an arena's calls, and tracks the segments that it holds. Any thread may use it.

    Attributes:
        wake: Called when there is something for the arena's listener to do.
        mapped: Lists the leased segments that the arena is using.
    """

    def __init__(self, path: Path, request: pb.OpenArenaRequest, timeout: float) -> None:
        self.path = path
        self.timeout = timeout
        self.rpcs = 0
        self.life = Lifecycle()
        self.held = HeldSegments()
        self.wake: Callable[[], None] = lambda: None
        self.mapped: Callable[[], list[int]] = list
        self._request = request
        self._lock_file: BinaryIO | None = None
        gate.watched.add(self)
        self.channel = Channel(path, timeout)
        self.terms = self._open(self.channel, request)
        self.token = self.terms.token
        self.claims = Claims(self)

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
            self.life.lose(f"the broker at {self.path} ended this arena and took its memory back")
            return
        request = pb.OpenArenaRequest()
        request.CopyFrom(self._request)
        request.quota, request.poison = self.terms.quota, self.terms.poison
        request.debug = self.terms.debug
        request.resume.token = self.token
        with self.held.lock:
            request.resume.leased.extend(self.held.leased)
            request.resume.attached.extend(self.held.attached)
            self.claims.describe(request.resume)
            terms = self._open(channel, request)
            # It stays connected even to a broker that it cannot use, which must count its memory.
            mismatched = len({(t.device.uuid, t.handles) for t in (terms, self.terms)}) > 1
            self.channel, self.held.doubtful = channel, False
            self.claims.terms = terms
            self.life.apply(Event.MISMATCH if mismatched else Event.RECONNECT)

    # Calls.

    def call(
        self,
        request: object,
        reply: type[Reply],
        *,
        nbytes: int = 0,
        waits: bool = False,
        channel: Channel | None = None,
    ) -> Reply:
        """Call the broker about this arena.

        Args:
            request: A message, whose token is filled in, or an iterator of them.
            reply: The type of the reply, which says which call this is.
            nbytes: How much memory the call may touch.
            waits: Whether it may wait for other clients' memory.
            channel: Sends the call to this run of the broker only, and never to a restarted one.
        """
        deadline = time.monotonic() + self.timeout
        channel = channel or self._await_broker(deadline)
        return self._send(channel, request, reply, deadline + self.allowance(nbytes, waits))

    def call_within(
        self,
        seconds: float | None,
        request: object,
        reply: type[Reply],
        consume: Callable[[Any], Any] | None = None,
    ) -> Reply:
        """Call with a deadline of the caller's own, or none. ``consume`` reads a streamed reply."""
        channel = self._await_broker(time.monotonic() + (seconds or self.timeout))
        deadline = seconds and time.monotonic() + seconds
        return self._send(channel, request, reply, deadline, consume)

    def allowance(self, nbytes: int, waits: bool) -> float:
        """Return the seconds that a call may take beyond the timeout."""
        return nbytes / _SLOWEST_BYTES_PER_SECOND + 3 * self.terms.trim_wait_seconds * waits

    def _send(
        self,
        channel: Channel,
        request: object,
        reply: type[Reply],
        deadline: float | None,
        consume: Callable[[Any], Any] | None = None,
    ) -> Reply:
        if hasattr(request, "token"):
            request.token = self.token
        self.rpcs += 1
        timeout = deadline and min(max(deadline - time.monotonic(), _POLL_SECONDS), 1e6)
        return cast(Reply, channel.call(method_for(reply), request, timeout, consume))

    def _await_broker(self, deadline: float) -> Channel:
        while True:
            self.life.raise_failure()
            if self.life.phase is Phase.ENDED:
                raise ArenaError("the arena is closed")
            if self.life.connected:
                return self.channel
            if time.monotonic() >= deadline:
                raise BrokerUnavailableError(
                    f"the broker at {self.path} has gone away, and none took its place within "
                    f"{self.timeout:g} s"
                )
            interruptible(time.sleep, _POLL_SECONDS)

    # Segments.

    @contextlib.contextmanager
    def acquire(
        self, request: object, reply: type[Granting], nbytes: int = 0
    ) -> Iterator[Acquired[Granting]]:
        """Make a call that grants a segment, to be mapped in the block.

        It retries while the broker restarts. If the block raises, the segment is returned.
        """
        allowance = self.allowance(nbytes, waits=reply is not pb.AttachResponse)
        deadline, renewed = time.monotonic() + self.timeout, False
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    attempt = self._acquire_once(request, reply, deadline, allowance)
                    acquired = stack.enter_context(attempt)
                    break
                except BrokerUnavailableError:
                    late = time.monotonic() - deadline
                    if late > allowance + _OVERSLEPT_SECONDS and not renewed:
                        deadline, renewed = time.monotonic() + self.timeout, True
                    elif late >= 0 or self.life.link in (Link.LOST, Link.MISMATCHED):
                        raise
                    interruptible(time.sleep, _POLL_SECONDS)
            yield acquired

    @contextlib.contextmanager
    def _acquire_once(
        self, request: object, kind: type[Granting], deadline: float, allowance: float
    ) -> Iterator[Acquired[Granting]]:
        channel = self._await_broker(deadline)
        if self.life.link is Link.MISMATCHED:
            raise BrokerUnavailableError(
                f"the broker now at {self.path} serves another device or kind of handle than the "
                "one that this arena was opened on"
            )
        self.reconcile(deadline)
        with self._changing():
            reply = self._send(channel, request, kind, deadline + allowance)
            with self.held.lock:
                if channel is not self.channel:
                    raise NoAnswerError(f"the broker at {self.path} was replaced during the call")
                self.held.add(reply.segment, leased=kind is pb.LeaseSegmentResponse)
        try:
            with self.opened(reply.segment, channel) as segment:
                yield Acquired(reply, segment, channel)
        except BaseException as error:
            if reply.segment.id not in self.mapped():
                self.abandon(reply.segment.id, error)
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

    def give_back(self, segment_ids: Sequence[int]) -> None:
        """Return unmapped segments. If that fails, ``reconcile`` returns them later."""
        if not segment_ids:
            return
        with contextlib.suppress(ArenaError), self._changing():
            with self.held.lock:  # if resume() has listed it, the new broker gets this call
                self.held.forget(segment_ids)
                channel = self.channel if self.life.connected else None
            if channel:
                request = pb.ReturnSegmentsRequest(segment_ids=segment_ids)
                self.call(request, pb.ReturnSegmentsResponse, channel=channel)
        if not self.held.ids():
            self.wake()  # a closed arena can end now

    def forget(self, segment_id: int) -> None:
        """Note that the broker has ended a hold."""
        self.held.forget([segment_id])
        self.wake()

    def abandon(self, segment_id: int, error: BaseException) -> None:
        """Return a segment whose use failed, without waiting again for a silent broker."""
        if isinstance(error, NoAnswerError | KeyboardInterrupt):
            self.held.forget([segment_id])
            self._request_reconcile()
        else:
            self.give_back([segment_id])

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Wrap a call that adds or returns segments, and note if its reply is lost."""
        call = object()
        try:
            try:
                with self.held.lock:
                    self.held.calls_in_flight.add(call)
                yield
            finally:  # first, since the listener reconciles only when no call is in flight
                self.held.calls_in_flight.discard(call)
        except BaseException as error:
            if isinstance(error, NoAnswerError) or not isinstance(error, ArenaError):
                self._request_reconcile()
            raise

    def _request_reconcile(self) -> None:
        with self.held.lock:
            self.held.doubtful = True
        self.wake()

    def reconcile(self, deadline: float | None = None) -> None:
        """After a lost answer, have the broker take back whatever is not held here."""
        held = self.held
        if not held.doubtful:
            return
        with held.lock, contextlib.suppress(ArenaError):
            if held.doubtful and not held.calls_in_flight and self.life.connected:
                kept = pb.ReturnSegmentsRequest.Held(segment_ids=held.ids())
                request = pb.ReturnSegmentsRequest(all_except=kept)
                deadline = deadline or time.monotonic() + self.timeout
                self._send(self.channel, request, pb.ReturnSegmentsResponse, deadline)
                held.doubtful = False

    def end(self) -> None:
        self.life.apply(Event.END)
        self.wake, self.mapped = lambda: None, list  # no cycle, so descriptors close at once
        self.channel.close()
        self._close_files()

    def disown(self) -> None:
        self.life.forked()
        self._close_files()

    def _close_files(self) -> None:
        if self._lock_file:
            self._lock_file.close()
        if hasattr(self, "page"):
            self.page.close()
