"""``keep`` with containers, ``pin`` as a context manager, and ``explain`` with no arena given."""

import collections

import numpy as np
import pytest

import arena_client as ac
from arena_core._native import Reports
from tests.faults.debug.support import tag


def test_keep_searches_containers(open_host, mode):
    arena = open_host(mode=mode)
    with arena.scope() as scope:
        a, b, c, lost = (arena.zeros(4) for _ in range(4))
        state = {"layers": [a, (b,)], "recent": collections.deque([c]), "step": 3, "name": None}
        state["itself"] = state
        assert scope.keep(state) is state
        assert scope.keep([]) == []
    assert [each.alive for each in (a, b, c, lost)] == [True, True, True, False]


def test_keep_refuses_what_it_cannot_search_and_keeps_nothing(open_host):
    arena = open_host()
    with arena.scope() as scope:
        x = arena.zeros(4)
        for bad, name in ([x, object(), x], "object"), (3, "int"), ("x", "str"):
            with pytest.raises(TypeError, match=f"not {name}"):
                scope.keep(bad)
    assert not x.alive


def test_keeping_arrays_does_not_search_the_heap_for_each(open_host, monkeypatch):
    arena, foreign = open_host(), np.ones(4)
    with arena.use("numpy"), arena.scope(reclaim=True) as scope:
        views = [np.full(4, float(n))[::-1][1:] for n in range(100)]
        lost = np.ones(4)
        with monkeypatch.context() as patch:
            patch.setattr(Reports, "blocks_at", lambda *_: pytest.fail("it searched"))
            scope.keep(views)
        scope.keep({"not the arena's": foreign})
        with pytest.raises(ValueError, match="not a live block"):
            scope.keep(foreign)
    assert [view[0] for view in views] == list(range(100))
    assert arena.explain(lost).verdict == "reclaimed"
    with arena.scope() as scope, pytest.raises(ValueError, match="not a live block"):
        scope.keep([lost])


def test_a_pin_ends_with_its_with_statement(open_host, mode):
    arena = open_host(mode=mode)
    x = arena.zeros(4)
    with pytest.raises(KeyError), x.pin() as pinned:
        with x.pin():
            x.free()
        assert pinned is x and x.alive
        raise KeyError
    assert not x.alive

    y = arena.zeros(4)
    pin = y.pin()
    with pin:
        arena.close()
    with pytest.raises(ValueError, match="entered once"), pin:
        pass


def test_explain_finds_the_arena_that_holds_its_subject(open_host):
    first, second, rpc = open_host(), open_host(), open_host(mode="rpc")
    with first.use("numpy"):
        a = np.empty(4)  # first
    with second.use("numpy"):
        b = np.zeros(4)  # second
    c = rpc.zeros(4)  # third
    reports = [ac.explain(each) for each in (a, b.ctypes.data, c, c.numpy())]
    assert [tag(each.allocated) for each in reports] == ["first", "second", "third", "third"]
    assert [each.verdict for each in reports] == ["uninitialised", "live", "live", "live"]
    assert ac.explain(np.ones(4)).verdict == "unknown"
    assert ac.explain(a.copy()).verdict == "from-poison"
    with pytest.raises(TypeError, match="not str"):
        ac.explain("a")
