"""Many pauses of an engine, with no broker."""

import ctypes
import os
import random
from pathlib import Path

import pytest

from arena_core.pause import Pause
from arena_core.sizes import KIB
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine


@pytest.mark.parametrize("policy", [PLAIN, POISONED, DEBUG], ids=["plain", "poison", "debug"])
def test_a_thousand_pauses_change_nothing(policy):
    choose, live, copies = random.Random(0), [], []
    with LocalEngine(policy=policy) as engine:

        def add():
            data = choose.randbytes(choose.randrange(1, 9 * KIB))
            block, address = engine.take(len(data), private=choose.random() < 0.5)
            ctypes.memmove(address, data, len(data))
            live.append((block, address, data))

        def census():
            peak = engine.heap.reports.counters()["peak_reserved_bytes"]
            segments = Path("/proc/self/maps").read_text().count("arena-segment")
            return peak, engine.source.held, segments, len(os.listdir("/proc/self/fd"))

        for _ in range(20):
            add()
        before = census()
        for _ in range(1000):
            pause = Pause(engine, "test")
            pause.begin([], None, copies.append)
            assert engine.source.held == 0
            assert copies[-1] <= engine.heap.reports.counters()["live_bytes"]
            engine.heap.drop(live.pop(choose.randrange(len(live)))[0], 0)
            pause.resume()
            add()
        assert census() == before
        assert all(ctypes.string_at(address, len(data)) == data for _, address, data in live)
        if policy.debug:
            engine.check(0)
            assert engine.corruptions() == []
