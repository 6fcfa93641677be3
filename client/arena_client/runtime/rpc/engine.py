"""The broker's engine, as the client sees it."""

from __future__ import annotations

import ctypes
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from arena_client.runtime.rpc.heap import RemoteHeap
from arena_client.transport.session import Session
from arena_core.access import Access, Extent
from arena_core.devices.base import Device
from arena_core.engine import await_streams, format_holders, top_holders
from arena_core.errors import ArenaError, CaptureError, OutOfMemoryError
from arena_core.policy import Policy
from arena_core.records import BlockInfo, Corruption, Leak
from arena_proto import arena_pb2 as pb
from arena_proto import limits

T = TypeVar("T")


def _message(extent: Extent) -> pb.Extent:
    return pb.Extent(block_id=extent.block, offset=extent.offset, length=extent.nbytes)


class RemoteAccess(Access):
    """Waits for this process's work, then has the broker move the bytes.

    During a capture, a fill or a copy belongs in the graph, so it is queued here instead.
    """

    def __init__(self, heap: RemoteHeap, device: Device, session: Session) -> None:
        super().__init__(heap, device)
        self._heap = heap
        self._session = session

    def read(self, extent: Extent, host: int) -> None:
        def receive(replies: Iterable[pb.ReadResponse]) -> None:
            done = 0
            for data in (reply.data for reply in replies):
                if done + len(data) > extent.nbytes:
                    raise ArenaError("the broker sent more than was asked for")
                ctypes.memmove(host + done, data, len(data))
                done += len(data)

        if extent.nbytes:
            self.settle(extent.block)
            request = pb.ReadRequest(source=_message(extent))
            self._heap.call(request, pb.ReadResponse, nbytes=extent.nbytes, consume=receive)

    def write(self, extent: Extent, host: int) -> None:
        def messages(request: pb.WriteRequest) -> Iterator[pb.WriteRequest]:
            for done in range(0, max(extent.nbytes, 1), limits.CHUNK_BYTES):
                length = min(limits.CHUNK_BYTES, extent.nbytes - done)
                with reading:
                    if not sending:  # the caller's array may be gone
                        return
                    request.data = ctypes.string_at(host + done, length) if length else b""
                yield request
                request = pb.WriteRequest()

        self.settle(extent.block)
        reading = threading.Lock()  # gRPC takes the chunks on a thread that can outlast the call
        first, sending = pb.WriteRequest(token=self._session.token, target=_message(extent)), True
        try:
            with self._heap.calling(first.deferred):
                self._heap.caller.call(messages(first), pb.WriteResponse, nbytes=extent.nbytes)
        finally:
            with reading:
                sending = False

    def fill(self, extent: Extent, pattern: bytes, *, fresh: bool = False) -> None:
        if self._in_capture(extent):
            super().fill(extent, pattern, fresh=fresh)
            return
        if not fresh:
            self.settle(extent.block)
        request = pb.FillRequest(target=_message(extent), pattern=pattern)
        self._heap.call(request, pb.FillResponse, nbytes=extent.nbytes)

    def copy(self, target: Extent, source: Extent) -> None:
        if self._in_capture(target) or self._in_capture(source):
            super().copy(target, source)
            return
        self.settle(target.block, source.block)
        request = pb.CopyRequest(target=_message(target), source=_message(source))
        self._heap.call(request, pb.CopyResponse, nbytes=target.nbytes)

    def _in_capture(self, extent: Extent) -> bool:
        return any(map(self._heap.capturing, self._heap.streams_of(extent.block)))


class RemoteEngine:
    def __init__(
        self,
        session: Session,
        device: Device,
        policy: Policy,
        name_holder: Callable[[BlockInfo], str],
        wake: Callable[[], None],
    ) -> None:
        self.device = device
        self.policy = policy
        self.stream = device.new_stream()
        self.heap = RemoteHeap(session, device, wake, poisoned=bool(policy.word))
        self.access = RemoteAccess(self.heap, device, session)
        self.access.streams.note(self.stream)
        self._session = session
        self._name_holder = name_holder
        self._last_streams: list[int] = []

    def alloc(self, size: int, stream: int, scope: int, site: int, flags: int) -> tuple[int, int]:
        attempt = partial(self.heap.alloc, size, stream, scope, site, flags)
        return self._retry_after_trim(size, attempt)

    def reserve(self, size: int) -> None:
        ask = partial(self.heap.call, kind=pb.ReserveResponse, nbytes=size, waits=True)
        self._retry_after_trim(size, lambda: ask(pb.ReserveRequest(size=size)))

    def _retry_after_trim(self, size: int, attempt: Callable[[], T]) -> T:
        """If memory is short, release this process's garbage and idle segments, and try again."""
        try:
            return attempt()
        except OutOfMemoryError:
            if size > self._session.terms.quota:
                raise
        gc.collect()
        self.heap.drain()
        self.trim(spare_reserved=True)
        try:
            return attempt()
        except OutOfMemoryError as refusal:
            if self.policy.debug and refusal.over_quota:
                # The broker knows call sites only by number, so they are named here.
                blocks = self.heap.reports.live_blocks()
                refusal.holders = tuple(top_holders(blocks, self._name_holder))
                refusal.args = (f"{refusal}. By call site: {format_holders(refusal.holders)}",)
            raise

    def trim(self, enough: int = 0, *, spare_reserved: bool = False) -> int:
        streams = [self.stream.handle, *self.heap.known_streams()]
        if any(map(self.heap.capturing, streams)):
            return 0
        # As in lease mode, the program's own call waits for the CUDA work that could still use it.
        if self.device.queues_work and not spare_reserved:
            self.device.synchronize(streams, check=False)
        request = pb.TrimRequest(enough=enough, spare_reserved=spare_reserved)
        return self.heap.call(request, pb.TrimResponse).trimmed_bytes

    def check(self, site: int) -> None:
        if self.heap.capturing(self.stream.handle):
            raise CaptureError("memory cannot be checked during a capture")
        self.device.synchronize(None)
        quota = self._session.terms.quota
        self.heap.call(pb.CheckRequest(site=site), pb.CheckResponse, nbytes=quota)

    def corruptions(self) -> list[Corruption]:
        found, self.heap.corruptions = self.heap.corruptions, []
        return found

    def leaks(self) -> list[Leak]:
        found = self.heap.call(pb.InspectRequest(), pb.InspectResponse).leaks
        return [Leak(each.site, each.nbytes, each.steps, each.bytes_per_step) for each in found]

    def raise_deferred(self) -> None:
        """Nothing to do: the broker's replies carry its device errors."""

    def mapped(self) -> list[int]:
        return list(self.heap.mirror.space.mappings)

    def close(self, site: int = 0) -> None:
        await_streams(self.device, [self.stream.handle, *self.heap.known_streams()])
        with self.heap.call_lock:
            self._last_streams = self.heap.known_streams()
            self.heap.mirror.unmap_except(self.heap.close(site, self.heap.step))

    def finish(self) -> None:
        await_streams(self.device, self._last_streams)
        self.heap.mirror.unmap_except([])
