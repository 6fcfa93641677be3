"""Segments for an engine that runs in the client."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from arena_client.transport.session import Session
from arena_core.devices.base import Segment
from arena_proto import arena_pb2 as pb


class LeaseSource:
    def __init__(self, session: Session) -> None:
        self.limit = session.terms.quota
        self.merges = session.terms.handles == pb.HANDLE_KIND_FD
        self._session = session

    @contextlib.contextmanager
    def lease(self, least: int, wanted: int, *, private: bool, wait: bool) -> Iterator[Segment]:
        request = pb.LeaseSegmentRequest(least=least, wanted=wanted, private=private, wait=wait)
        with self._session.acquire("LeaseSegment", request, wanted) as grant:
            yield grant.segment

    def give_back(self, segment_ids: Sequence[int]) -> None:
        self._session.give_back(segment_ids)
