"""refresh() maps a newer version at the same addresses."""

import uuid

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, bits

on_descriptors = pytest.mark.parametrize("backend", ["host", "cuda-fd"])
on_cuda_descriptors = pytest.mark.parametrize("backend", ["cuda-fd"])


def weights(value):
    return {"a": np.full(KIB, value, "float32"), "b": np.full((2, KIB), value, "float32")}


def values(buffer):
    return {float(value) for each in buffer.values() for value in np.unique(each.read())}


@pytest.fixture
def name(arena):
    """A buffer at version 1, in which every element is 1."""
    arena.publish(name := uuid.uuid4().hex, weights(1))
    yield name
    arena.unpublish(name)


@on_descriptors
def test_the_newest_version_is_at_the_same_addresses(arena, rig, name):
    w, other = arena.attach(name), arena.attach(name)
    addresses = [each.ptr for each in w.values()]
    assert w.refresh() == w.version == 1
    arena.publish(name, weights(2))
    arena.publish(name, dict(reversed(weights(3).items())))
    assert values(w) == {1}
    assert w.refresh() == w.version == 3
    assert [each.ptr for each in w.values()] == addresses
    assert rig.peek(addresses[0], 4 * KIB) == {bits(3)}
    assert (values(w), values(other)) == ({3}, {1})


@on_descriptors
def test_queued_work_reads_the_version_that_it_was_queued_on(arena, rig, name):
    w, target, stream = arena.attach(name), arena.zeros(KIB), arena.new_stream()
    arena.publish(name, weights(2))
    rig.slow_write(stream, target, 7)
    rig.copy(stream, target, w["a"])
    w.refresh()
    stream.synchronize()
    assert set(target.read()) == {1}


@on_cuda_descriptors
def test_a_captured_graph_replays_on_the_new_version(arena, rig, name):
    w, target = arena.attach(name), arena.zeros(KIB)
    arena.publish(name, weights(2))
    with rig.capturing(arena.stream) as graph:
        rig.copy(arena.stream, target, w["a"])
        with pytest.raises(ac.CaptureError, match="cannot be refreshed during a capture"):
            w.refresh()
    graph.replay(arena.stream)
    assert set(target.read()) == {1}
    w.refresh()
    graph.replay(arena.stream)
    assert set(target.read()) == {2}


@on_descriptors
def test_another_layout_is_refused_and_the_old_version_stays(arena, name):
    w, same = arena.attach(name), weights(2)
    for changed, reason in [
        ({**same, "a": np.zeros(KIB, "int32")}, r"'a' was float32\[1024\] and is int32\[1024\]"),
        ({**same, "b": same["b"].T}, r"'b' was float32\[2, 1024\] and is float32\[1024, 2\]"),
        ({"a": same["a"]}, "'b' was .* and is absent"),
        ({**same, "c": 1}, "'c' was absent"),
        ({**same, "note": "text"}, "more than a flat dict"),
    ]:
        arena.publish(name, changed)
        with pytest.raises(ac.VersionError, match=reason):
            w.refresh()
        assert (w.version, values(w)) == (1, {1})
    assert arena.publish(name, same) == w.refresh()
    assert values(w) == {2}


@pytest.mark.standin
@on_cuda_descriptors
@pytest.mark.parametrize("call", ["cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"])
def test_a_driver_that_fails_leaves_the_old_version(arena, name, driver_controls, call):
    w = arena.attach(name)
    arena.publish(name, weights(2))
    driver_controls.fail_next(call, 2)
    with pytest.raises(ac.OutOfMemoryError):
        w.refresh()
    assert (w.version, values(w)) == (1, {1})
    assert (w.refresh(), values(w)) == (2, {2})


@pytest.mark.parametrize("backend", ["cuda-ipc"])
def test_ipc_handles_give_versions_but_no_refresh(arena, name):
    with pytest.raises(ac.ArenaError, match="needs descriptor segments"):
        arena.attach(name).refresh()
    arena.publish(name, weights(2))
    assert values(arena.attach(name, newer_than=1)) == {2}
