"""What publish takes: tied arrays and nested checkpoints."""

import math

import numpy as np
import pytest

import arena_client as ac
from arena_client.buffers import nesting
from tests.faults.sharing.conftest import MIB, on_descriptors, on_host, reserved
from tests.support.brokers import eventually


def test_tied_arrays_are_stored_once(small, connect):
    arena = connect(small)
    big, square = np.ones(4 * MIB, "uint8"), np.arange(4).reshape(2, 2)
    own = arena.zeros(4)
    tied = {"a": big, "b": big[:], "t": square.T, "u": square.T, "own": own, "same": own}
    before = reserved(small)
    arena.publish("w", {**tied, "square": square, "one": 1, "also one": 1})
    w = arena.attach("w")
    assert reserved(small) - before <= 6 * MIB
    assert [w[key].ptr for key in ("a", "t", "own")] == [w[key].ptr for key in ("b", "u", "same")]
    assert len({each.ptr for each in w.values()}) == 6
    assert np.array_equal(w["u"].read(), square.T) and np.array_equal(w["square"].read(), square)


@on_host
def test_a_lost_tie_is_a_change_of_layout(small, connect):
    arena, x = connect(small), np.ones(4)
    arena.publish("w", {"a": x, "b": x})
    w = arena.attach("w")
    arena.publish("w", {"a": x, "b": x + 1})
    with pytest.raises(ac.VersionError, match="'b' has moved"):
        w.refresh()


@on_descriptors
def test_a_nested_checkpoint_comes_back_nested_and_refreshes(small, connect):
    def checkpoint(n):
        group = {"lr": n / 10, "betas": (0.9, math.inf), "fused": None, "on": True, "ids": [0, 1]}
        optimizer = {"state": {0: {"m": np.full(2, n)}, "0": {}}, "groups": [group]}
        return {"step": n, "sizes": [n, n], "name": f"é{n}", "optimizer": optimizer}

    def read(value):
        return value.read().tolist() if isinstance(value, ac.Storage) else value

    def listed(value):
        return value.tolist() if isinstance(value, np.ndarray) else value

    arena = connect(small)
    arena.publish("w", checkpoint(1))
    w = arena.attach("w")
    assert isinstance(w["step"], ac.Storage) and isinstance(w["sizes"], ac.Storage)
    assert repr(nesting.convert(w, read)) == repr(nesting.convert(checkpoint(1), listed))
    arena.publish("w", checkpoint(2))
    w.refresh()
    assert repr(nesting.convert(w, read)) == repr(nesting.convert(checkpoint(2), listed))


@on_host
def test_a_buffer_with_no_arrays_refreshes_and_one_let_go_does_not(small, connect):
    arena = connect(small)
    arena.publish("w", {"state": "starting"})
    w = arena.attach("w")
    arena.publish("w", {"state": "running"})
    w.refresh()
    assert w == {"state": "running"}
    arena.publish("w", {"a": 1})
    w = arena.attach("w")
    w.clear()
    arena.publish("w", {"a": 2})
    with pytest.raises(ac.ArenaError, match="has been let go"):
        w.refresh()
    arena.unpublish("w")
    eventually(lambda: not reserved(small))


@on_host
def test_what_cannot_be_published_is_named(small, connect):
    arena, x, cycle = connect(small), np.ones(2), {}
    cycle["again"] = cycle
    refused = [
        ({"o": {"state": {3: {"m": object()}}}}, TypeError, "'o/state/3/m'"),
        ({"o": [x, {1, 2}]}, TypeError, "'o/1'"),
        ({"o": {(1, 2): x}}, TypeError, r"'o': key \(1, 2\)"),
        ({7: x}, TypeError, "key 7"),
        ({"a/b": x, "a": {"b": x}}, ValueError, "'a/b': two arrays"),
        ({"a": {"k" * 300: x}}, ValueError, "'a/kkk.* longer than"),
        (cycle, ValueError, "'again/again.* nested over 32"),
        ({"o": {"text": "x" * 5 * MIB}}, ValueError, "over the limit of 4 MiB"),
        ({"empty": np.empty((0, 2**60), "uint8")}, ValueError, "'empty'.* over the limit"),
    ]
    if int(np.__version__.split(".")[0]) >= 2:
        refused.append(({"axes": np.ones([1] * 33)}, ValueError, "'axes'.* at most 32 axes"))
    for contents, error, words in refused:
        with pytest.raises(error, match=words):
            arena.publish("w", contents)
    assert not reserved(small)
