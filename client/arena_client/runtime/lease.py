"""Lease mode: the heap runs in this process, over segments leased from the broker."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence

from arena_client.lifecycle import Phase
from arena_client.runtime.base import Runtime
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.listener import Listener
from arena_client.runtime.resources import Alarm, Resources
from arena_client.runtime.turns import Turns
from arena_client.transport.session import Session
from arena_core._native import Heap
from arena_core.devices.base import Device, Segment
from arena_core.engine import Engine
from arena_core.errors import ArenaError
from arena_core.growth import Scarcity
from arena_core.policy import Policy
from arena_proto import arena_pb2 as pb

_log = logging.getLogger("arena")

_IDLE_SECONDS = 3.0  # for which a peak must have passed before the system gets its pages back


class LeaseRuntime(Runtime):
    mode = "lease"
    heap: Heap
    engine: Engine
    turns: Turns

    @classmethod
    def open(cls, session: Session, device: Device, policy: Policy) -> LeaseRuntime:
        alarm = Alarm()  # first, so that its failure leaves no engine to close
        log, source = FindingsLog(), _LeasedSegments(session)
        engine = Engine(device, source, policy, log.name_holder)
        resources = Resources(session, engine, alarm)
        turns = Turns(session, engine)
        engine.turns = source.turns = turns
        session.claims.on_notice.append(turns.hear)

        def untie() -> None:  # with no cycle, descriptors close at once
            engine.turns = source.turns = None
            session.claims.on_notice.clear()

        resources.on_close.append(untie)
        runtime = cls(_LeaseListener(resources, engine.heap), log)
        runtime.turns = turns
        return runtime

    def make_room(self, size: int, stream: int, *, private: bool = False) -> None:
        """Grow until a framework's block fits, collecting garbage before giving up."""
        self.require_open()
        self.engine.make_room(size, stream, private, True)

    @property
    def paused_bytes(self) -> int:
        """The bytes that a resume needs, or 0 if the arena is not paused."""
        pause = self.resources.pause
        return pause.nbytes if pause else 0


class _LeasedSegments:
    def __init__(self, session: Session) -> None:
        self.limit = session.terms.quota
        self.merges = session.terms.handles == pb.HANDLE_KIND_FD
        self.turns: Turns | None = None
        self.scarcity = Scarcity()
        self._session = session

    @contextlib.contextmanager
    def lease(self, least: int, wanted: int, *, private: bool, wait: bool) -> Iterator[Segment]:
        request = pb.LeaseSegmentRequest(least=least, wanted=wanted, private=private, wait=wait)
        began = time.monotonic()
        with self._session.acquire(request, pb.LeaseSegmentResponse, wanted) as acquired:
            if acquired.reply.HasField("segments_left"):
                self.scarcity.segments_left = acquired.reply.segments_left
            yield acquired.segment
        if turns := self.turns:
            turns.note_lease(max(acquired.segment.size - least, 0), time.monotonic() - began)

    def give_back(self, segment_ids: Sequence[int]) -> None:
        self._session.give_back(segment_ids)


class _LeaseListener(Listener):
    """A leased arena outlives its broker, if its segments came as descriptors."""

    def __init__(self, resources: Resources, heap: Heap) -> None:
        super().__init__(resources, heap.released_fd)
        self._heap = heap
        self._next_release = time.monotonic() + _IDLE_SECONDS
        heap.reports.show_counters(self._session.page_address)

    def _tidy(self) -> int | None:
        if not self.resources.engine.device.host_addressable or not self._life.open:
            return None
        now = time.monotonic()
        if now >= self._next_release:
            self._heap.ranges.release_idle_pages()
            self._next_release = now + _IDLE_SECONDS
        return math.ceil((self._next_release - now) * 1000)

    def _broker_gone(self, message: str) -> None:
        if self._session.terms.handles != pb.HANDLE_KIND_FD:
            self._life.lose(f"{message}, and memory shared by IPC handle does not outlive it")
        elif self._life.open:
            _log.warning("%s; this arena carries on within the memory that it holds", message)

    def _reconnect(self) -> None:
        session = self._session
        page = session.page  # the heap writes its counters there until it is given the next page
        try:
            session.resume()
        except (ArenaError, OSError, ValueError) as error:
            _log.debug("no broker has taken the arena yet: %s", error)
        if session.page is not page:
            self._heap.reports.show_counters(session.page_address)
            page.close()
        if self._life.connected:
            if self._life.phase is Phase.CLOSED:
                self.resources.report_close()
            _log.info("reconnected to the broker at %s", session.path)
