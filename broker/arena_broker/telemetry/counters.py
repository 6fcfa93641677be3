"""What the broker counts. Every label is one of a fixed set, and no figure here ever falls."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from arena_broker.messages import SERVICE
from arena_proto import arena_pb2 as pb

REFUSAL_REASONS = ("quota", "capacity", "limit", "forbidden", "token", "unavailable")
LATENCY_BOUNDS = (25e-6, 100e-6, 250e-6, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)

# An arena's counters that add to the totals of the same names, except that "step" adds to "steps".
_TOTALLED = ("step", "allocations", "poison_fills", "skipped_fills", "stale_frees")
_MOST_PER_SECOND = 10_000_000


class Counters:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.totals: Counter[str] = Counter()  # by the fields of Totals in arena.proto
        self.waited_seconds = 0.0
        self.refusals = dict.fromkeys(REFUSAL_REASONS, 0)
        zeros = [0] * (len(LATENCY_BOUNDS) + 1)
        self.methods = {m: pb.MethodStats(method=m, counts=zeros) for m in SERVICE.methods_by_name}


class ArenaTally:
    """Adds one arena's counters to the totals, without trusting the client that writes them.

    If a counter falls, the total stays as it is. If it leaps, the total grows no faster than a
    real arena could count.
    """

    def __init__(self, totals: Counter[str], *, resumed: bool) -> None:
        self._totals = totals
        self._opened = time.monotonic()
        self._counted: Counter[str] = Counter()
        # A survivor's first figures are its baseline, since an earlier broker counted those.
        self.baseline: Mapping[str, int] | None = None if resumed else Counter()

    def update(self, counters: Mapping[str, int]) -> None:
        if self.baseline is None:
            self.baseline = dict(counters) if any(counters.values()) else None
            return
        most = int((time.monotonic() - self._opened + 1) * _MOST_PER_SECOND)
        for name in _TOTALLED:
            gain = min(counters[name] - self.baseline[name], most) - self._counted[name]
            if gain > 0:
                self._counted[name] += gain
                self._totals["steps" if name == "step" else name] += gain
