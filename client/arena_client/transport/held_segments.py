"""The client's own record of the segments that it holds."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator

from arena_proto import arena_pb2 as pb


class HeldSegments:
    """What a new broker is told, and what the present one is told after an answer was lost.

    Attributes:
        lock: Keeps the record still while it is being declared.
        doubtful: The broker may count something that is not here.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.doubtful = False
        self.leased: list[pb.Segment] = []
        self.attached: list[pb.Segment] = []  # one for each hold, drafts included
        self._changes: set[object] = set()

    def ids(self) -> list[int]:
        return [segment.id for segment in self.leased + self.attached]

    def add(self, segment: pb.Segment, *, leased: bool) -> None:
        with self.lock:
            kind = self.leased if leased else self.attached
            kind.append(pb.Segment(id=segment.id, size=segment.size))

    def forget(self, segment_ids: Iterable[int]) -> None:
        """End one hold for each mention of a segment."""
        left = Counter(segment_ids)

        def ends(segment: pb.Segment) -> bool:
            left[segment.id] -= 1
            return left[segment.id] >= 0

        if left:
            with self.lock:
                self.leased = list(itertools.filterfalse(ends, self.leased))
                self.attached = list(itertools.filterfalse(ends, self.attached))

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Mark a time in which this record and the broker's are expected to differ."""
        change = object()
        try:
            with self.lock:
                self._changes.add(change)
            yield
        finally:
            self._changes.discard(change)

    @property
    def steady(self) -> bool:
        return not self._changes
