"""Debug mode on arrays that NumPy allocated. The other two hooks are in tests/frameworks/numpy."""

import ctypes

import numpy as np
import pytest

import arena_client as ac
from tests.faults.debug.support import tag


@pytest.fixture
def arena(open_host):
    arena = open_host(quarantine="1MiB")
    with arena.use("numpy"):
        yield arena


def test_an_overrun_found_in_numpys_free_is_raised_at_the_end_of_the_step(arena):
    reached = False
    with pytest.raises(ac.CorruptionError) as caught, arena.step():
        x = np.full(10, 2.0)  # birth
        ctypes.memset(x.ctypes.data, 1, x.nbytes + 1)
        del x  # death
        reached = np.ones(10).all()
    (finding,) = caught.value.findings
    assert reached
    assert (finding.kind, finding.offset) == ("overrun", 80)
    assert (tag(finding.allocated), tag(finding.reclaimed)) == ("birth", "death")


def test_a_stale_write_is_found_when_numpy_reuses_the_memory(open_host):
    arena = open_host(quarantine=0)
    with pytest.raises(ac.CorruptionError) as caught, arena.use("numpy"), arena.step():
        address = np.empty(100).ctypes.data  # temporary
        ctypes.memset(address + 16, 1, 1)
        np.empty(100)  # reuse
    (finding,) = caught.value.findings
    assert (finding.offset, tag(finding.allocated), tag(finding.used)) == (16, "temporary", "reuse")


def test_explain_tells_the_three_nans_apart(arena):
    with arena.step(reclaim=True):  # death
        stale = np.ones((16, 16))  # stale
    for _ in range(20):  # more than the quarantine holds
        np.ones(1 << 14)
    unwritten = np.empty((16, 16))  # unwritten
    with np.errstate(invalid="ignore"):
        computed = np.sqrt(-np.ones((16, 16)))  # computed
    told = [arena.explain(each[3:, ::2]) for each in (stale, unwritten, computed)]
    assert [(each.verdict, tag(each.allocated)) for each in told] == [
        ("reclaimed", "stale"),
        ("uninitialised", "unwritten"),
        ("computed-nan", "computed"),
    ]
    assert tag(told[0].reclaimed) == "death"
    loss = arena.explain(stale.sum())
    assert (loss.verdict, tag(loss.related[0].allocated)) == ("from-poison", "stale")


def test_a_reclaimed_array_is_itself_even_where_a_new_one_lies_over_it(open_host):
    arena = open_host(quarantine=0)
    with arena.use("numpy"):
        with arena.step(reclaim=True):
            stale = np.ones(1 << 12)  # stale
        newer = np.full(1 << 11, 5.0)  # newer
        assert stale[1000] == 5
        told = arena.explain(stale[1000:1010])
        assert (told.verdict, tag(told.allocated)) == ("reclaimed", "stale")
        assert [tag(each.allocated) for each in told.related] == ["newer"]
        assert arena.explain(newer).verdict == "live"


def test_a_leak_is_counted_whole_and_lazy_state_is_not(arena):
    source, kept, state = np.ones(1024), [], {}
    for _ in range(40):  # the interpreter specialises this loop part of the way through
        with arena.step():
            state.setdefault("momentum", np.zeros(1024))
            kept.append(source.copy())  # leak
    (leak,) = arena.findings()
    assert (tag(leak.allocated), leak.nbytes, leak.bytes_per_step) == ("leak", 40 * 8192, 8192)
