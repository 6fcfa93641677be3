"""The client's own record of the segments that it holds."""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Iterable

from arena_proto import arena_pb2 as pb


class HeldSegments:
    """It is sent to a restarted broker, and to the present one after a reply was lost.

    Attributes:
        lock: Held to change the record, and while it is being sent.
        doubtful: A reply was lost, so the broker may count a segment that is not listed here.
        calls_in_flight: Calls that add or return segments. The two records may differ meanwhile.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.doubtful = False
        self.leased: list[pb.Segment] = []
        self.attached: list[pb.Segment] = []  # one for each hold, drafts included
        self.calls_in_flight: set[object] = set()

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
