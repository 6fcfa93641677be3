"""Work grows in step with its input, and never comes in one piece that holds other threads up."""

import gzip

import numpy as np
import pytest

from arena_client.memory import kept_arrays
from arena_client.tracing.format import TraceError
from arena_client.tracing.reader import read_trace
from tests.support.local_engine import LocalEngine


class Counting:
    """Counts the searches of every block that a heap's reports are asked for."""

    def __init__(self, reports):
        self.searches, self._reports = 0, reports

    def __getattr__(self, name):
        self.searches += name != "framework_block"
        return getattr(self._reports, name)


def test_keeping_many_arrays_does_not_search_once_for_each(host, monkeypatch):
    finders, finder = [], kept_arrays._Finder

    def counted(reports):
        finders.append(Counting(reports))
        return finder(finders[-1])

    monkeypatch.setattr(kept_arrays, "_Finder", counted)
    with host.connect() as arena:
        with arena.scope() as scope:
            storages = [arena.empty(4) for _ in range(600)]
            views, foreign = [each.numpy()[1:] for each in storages], [np.ones(1)] * 600
            stale = (dead := arena.empty(4)).numpy()
            dead.free()
            for refused in ([[stale], views], [foreign[0], views]):
                with pytest.raises(ValueError, match="not a live block"):
                    scope.keep(*refused)
            scope.keep([foreign, views[1:]])
        assert [each.alive for each in storages] == [False] + [True] * 599
        assert finders[-1].searches <= kept_arrays._SEARCHES + 2
        with arena.use("numpy"), arena.scope(reclaim=True) as scope:
            scope.keep([np.empty(4) for _ in range(600)])
        assert finders[-1].searches == 0


def test_live_blocks_come_in_pieces_that_miss_none():
    with LocalEngine() as engine:
        made = [engine.take(8)[0] for _ in range(1000)]
        for block in made[::3]:
            engine.heap.free(block, 0)
        live = [block for number, block in enumerate(made) if number % 3]
        assert [each.id for each in engine.heap.reports.live_blocks_after(live[4], 2)] == live[5:7]
        assert [each.id for each in engine.live_blocks()] == live


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_blank_lines_before_a_header_are_refused_early(tmp_path, pack):
    (path := tmp_path / "blank").write_bytes(pack(b"\n" * (5 << 20)))
    with pytest.raises(TraceError, match=r"1,000 blank lines|500 times its size"):
        read_trace(path)
