"""Reads of unwritten and freed NumPy memory, and overruns of guards, in a hooked arena."""

import ctypes
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import arena_client as ac
from arena_client.arena import runtime_of


@pytest.fixture
def host(open_host):
    arena = open_host(mode="lease")
    with arena.use("numpy"):
        yield arena


def line():
    return sys._getframe(1).f_lineno


def found(arena):
    arena.check()
    return [(each.kind, each.allocated[0].line, each.used[0].line) for each in arena.findings()]


@pytest.mark.parametrize("stored", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("computed", ["f4", "f8"])
def test_a_scalar_from_unwritten_memory_names_the_first_result(host, stored, computed):
    values, allocated = np.empty(101, stored), line()
    values[:-1] = 1
    converted, used = values.real.astype(computed), line()
    assert np.isnan((-converted * 2).sum())
    assert found(host) == [("uninitialised-read", allocated, used)]


def test_a_scalar_on_the_allocating_line_is_found(host):
    _, here = np.empty(10).sum(), line()
    assert found(host) == [("uninitialised-read", here, here)]


def test_unwritten_memory_that_reaches_no_scalar_is_no_finding(host):
    buffer = np.empty(64)
    buffer[:10] = 1
    grown = np.concatenate([buffer, np.empty_like(buffer)]) * 2
    assert grown[:10].sum() == 20
    assert list(buffer)[:10] == [1] * 10
    assert np.empty(()).copy().shape == np.empty(1).copy()[0].shape
    assert found(host) == []


def test_the_tags_of_one_arena_mean_nothing_in_another(host, open_host):
    spare = [np.empty(4), np.empty(4)]
    spare += [np.empty(4), np.empty(4).copy()]
    other = open_host(mode="lease")
    with other.use("numpy"):
        for _ in range(2):
            np.zeros(4)
            np.concatenate(spare)
    assert found(other) == []


@pytest.mark.parametrize("dtype", ["u1", "i4", "f4", "f8"])
@pytest.mark.parametrize("quarantine", [0, "1MiB"])
def test_a_copy_of_freed_memory_is_a_finding(open_host, dtype, quarantine):
    arena = open_host(mode="lease", quarantine=quarantine)
    with arena.use("numpy"):
        address, allocated = np.arange(64, dtype=dtype).ctypes.data, line()
        stale = ctypes.string_at(address, 64)
        _, used = np.frombuffer(stale, dtype).copy(), line()
    assert found(arena) == [("use-after-free", allocated, used)]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sum_past_the_end_is_an_overrun(host, dtype):
    values, allocated = np.ones(25, dtype), line()
    _, used = as_strided(values, (26,)).sum(), line()
    assert found(host) == [("overrun", allocated, used)]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "i4", "u1"])
@pytest.mark.parametrize("index", [-2, -1, 25, 26, 32])
def test_adding_to_one_element_of_a_guard_is_an_overrun(host, dtype, index):
    values = np.zeros(25, dtype)
    outside = (ctypes.c_char * values.itemsize).from_address(
        values.ctypes.data + index * values.itemsize
    )
    np.frombuffer(outside, dtype)[:] += 1
    with pytest.raises(ac.CorruptionError) as raised:
        host.check()
    [finding] = raised.value.findings
    assert (finding.kind, finding.offset // values.itemsize) == ("overrun", index)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_adding_past_a_storage_is_an_overrun_on_any_device(arena, dtype):
    storage, device = arena.zeros(25, dtype), runtime_of(arena).device
    end, width = storage.ptr + storage.nbytes, np.dtype(dtype).itemsize
    device.synchronize(None)
    total = np.frombuffer(device.read_bytes(end, width), dtype) + 1
    for offset, byte in enumerate(total.tobytes()):
        device.fill(end + offset, 1, bytes([byte]), arena.stream.handle)
    with pytest.raises(ac.CorruptionError) as raised:
        arena.check()
    [finding] = raised.value.findings
    assert (finding.kind, finding.offset // width) == ("overrun", 25)


def test_a_storage_keeps_plain_poison_and_explain_knows_tags(host):
    assert set(host.empty(8, "uint32").read().tolist()) == {0x7FF80000}
    for dtype, other in (("f4", "f8"), ("f8", "f4")):
        unwritten = np.empty(8, dtype)
        assert unwritten.tobytes()[:4] != (0x7FF80000).to_bytes(4, "little")
        assert host.explain(unwritten).verdict == "uninitialised"
        assert host.explain(unwritten.astype(other)).verdict == "from-poison"


def test_no_step_reclaims_an_array_of_objects(host):
    with host.step(reclaim=True):
        numbers, names = np.zeros(2), np.array(["a", None], object)
        records = np.zeros(2, "u1,O")
        subclass = np.empty_like(names.view(np.recarray))
        resized = np.array([[]] * 2 + [None], object)
        resized.resize(40, refcheck=False)
    assert host.explain(numbers).verdict == "reclaimed"
    assert (names.tolist(), records.tolist()) == (["a", None], [(0, 0)] * 2)
    assert (subclass.tolist(), resized[2]) == ([None] * 2, None)


def test_a_finding_has_the_size_of_the_array_that_was_read_and_not_of_its_mask(host):
    views = np.arange(500) % 2
    np.divide(views, views, where=views > 0, out=None).mean()
    assert [each.nbytes for each in host.findings()] == [4000]
