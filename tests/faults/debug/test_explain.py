import dataclasses
import mmap

import ml_dtypes  # noqa: F401
import numpy as np
import pytest

from arena_client.debug import nan_scan
from arena_core import _native
from tests.faults.debug.support import DeviceArray, array_at, raw_view, tag

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]


def test_a_dead_storage_has_all_three_places(arena):
    with arena.step(), arena.scope("attention"):  # reclaim
        x = arena.zeros((4, 8))  # birth
    told = arena.explain(x)  # question
    assert told.verdict == "reclaimed"
    assert list(map(tag, (told.allocated, told.reclaimed, told.asked))) == [
        "birth",
        "reclaim",
        "question",
    ]
    assert "the exit of scope 'attention' (depth 1) in step 0" in told.summary
    assert "x = arena.zeros((4, 8))" in str(told)
    assert arena.explain(_native.part(x, 32, 32, (8,), x.dtype)).reclaimed == told.reclaimed
    assert arena.findings() == []  # to ask is no bug
    with pytest.raises(dataclasses.FrozenInstanceError):
        told.verdict = "live"


@pytest.mark.parametrize("debug", [True, False])
def test_a_stale_view_is_not_taken_for_the_new_owner_of_its_address(open_arena, debug):
    arena = open_arena(debug=debug, quarantine=0)
    old = arena.zeros((4, 8))  # old
    address, stale = old.ptr, raw_view(arena, old)
    arena.reset()  # reset
    new = arena.zeros((4, 8))  # new
    fresh = raw_view(arena, new)
    assert new.ptr == address

    for subject in (old, stale, stale[1:], stale[::-1, 3:6]):
        told = arena.explain(subject)
        assert told.verdict == "reclaimed"
        assert "the reset that ended step 0" in told.summary
        assert [heir.verdict for heir in told.related] == ["live"]
        if debug:
            assert tag(told.allocated) == "old"
            assert tag(told.reclaimed) == "reset"
            assert tag(told.related[0].allocated) == "new"
        else:
            assert "debug=True" in str(told)
    assert {arena.explain(each).verdict for each in (new, fresh, fresh[2:])} == {"live"}
    # A bare address could be either, and the report says so.
    told = arena.explain(address + 4)
    assert (told.verdict, [each.verdict for each in told.related]) == ("live", ["reclaimed"])


@pytest.mark.parametrize("pattern", ["nan", "wide"])
def test_poison_and_computed_nans_are_told_apart_in_every_width(open_arena, pattern):
    arena = open_arena(debug=True, poison=pattern)
    for dtype in FLOATS:
        x = arena.empty((3, 4), dtype)
        told = arena.explain(x)
        assert (told.verdict, told.count, told.index) == ("uninitialised", 12, (0, 0)), dtype
        x.write(np.ones((2, 4), dtype))
        told = arena.explain(raw_view(arena, x))
        assert (told.verdict, told.count, told.index) == ("uninitialised", 4, (2, 0)), dtype
        assert arena.explain(raw_view(arena, x)[:2]).verdict == "live", dtype

        with np.errstate(invalid="ignore"):
            nans = np.array([1, 0, 1, 0], "f4") / np.array([1, 0, 1, 0], "f4")
            nans[3] = np.nan  # the other sign
            x.write(nans.astype(dtype), offset=8)
        told = arena.explain(x)
        assert (told.verdict, told.count, told.index) == ("computed-nan", 2, (2, 1)), dtype

        x.fill(0)  # half of the `nan` pattern, in the narrow types
        assert arena.explain(x).verdict == "live", dtype


def test_the_nan_of_a_gpus_half_arithmetic_is_not_taken_for_wide_poison(open_arena):
    arena = open_arena(debug=True, poison="wide")
    x = arena.from_array(np.array([0x3C00, 0x7FFF], np.uint16).view(np.float16))
    assert arena.explain(x).verdict == (
        "uninitialised" if arena.device == "host" else "computed-nan"
    )


def test_the_last_of_an_odd_number_of_halves_and_integers_are_seen_unwritten(arena):
    x = arena.empty(5, "float16")
    x.write(np.ones(4, np.float16))
    assert arena.explain(x).index == (4,)
    y = arena.empty(4, "float16")
    y.write(np.ones(3, np.float16))
    assert arena.explain(y).index == (3,)
    for dtype in ("int64", "int32", "int16", "uint8", "bool"):
        assert arena.explain(arena.empty(8, dtype)).count == 8
        assert arena.explain(arena.zeros(8, dtype)).verdict == "live"


def test_an_address_is_explained_while_its_block_lives_and_after(arena):
    x = arena.empty(16)  # birth
    x.write(np.ones(8, np.float32))
    address = x.ptr
    assert arena.explain(address + 4).verdict == "live"
    assert arena.explain(np.uint64(address + 41)).verdict == "uninitialised"
    for beside in (address - 1, address + 64):
        told = arena.explain(beside)
        assert (told.verdict, tag(told.allocated)) == ("out-of-bounds", "birth")
    del x  # gone
    told = arena.explain(address + 4)
    assert (told.verdict, tag(told.reclaimed)) == ("reclaimed", "gone")
    assert "at offset 4 " in told.summary


def test_nothing_faults_on_memory_that_is_foreign_or_unmapped(arena):
    x = arena.empty(1 << 18)
    trimmed = x.ptr
    del x
    assert arena.trim()
    with mmap.mmap(-1, 4096, prot=0) as forbidden:
        closed = np.frombuffer(forbidden, np.uint8).ctypes.data
        for address in (0, 8, trimmed, closed, (1 << 47) - 8, (1 << 64) - 1):
            assert arena.explain(address).verdict == "unknown"
        for address in (8, trimmed, closed):
            verdicts = [
                arena.explain(array_at(address, (64,))).verdict,
                arena.explain(DeviceArray(None, array_at(address, (64,)))).verdict,
            ]
            assert verdicts == ["unknown", "unknown"]
    far = np.lib.stride_tricks.as_strided(np.zeros(4), (1 << 20,), (1 << 20,))
    verdict = arena.explain(far).verdict
    assert verdict == "unknown"


def test_a_view_that_reaches_out_of_its_block_is_not_read(open_host):
    arena = open_host()
    x = arena.zeros(10)
    verdict = arena.explain(np.lib.stride_tricks.as_strided(x.numpy(), (1 << 32,), (4,))).verdict
    assert verdict == "out-of-bounds"


def test_bad_subjects_are_refused_by_name(open_host):
    arena = open_host()
    for subject in ("x", None, True, [1.0]):
        with pytest.raises(TypeError, match=type(subject).__name__):
            arena.explain(subject)
    for address in (-1, 1 << 64):
        with pytest.raises(ValueError, match="not an address"):
            arena.explain(address)


def test_empty_scalar_and_non_numeric_subjects(open_host, mode):
    arena = open_host(mode=mode)
    assert arena.explain(arena.empty((0, 3))).verdict == "live"
    assert arena.explain(arena.empty((4, 3)).numpy()[4:]).verdict == "live"
    assert arena.explain(arena.empty(())).verdict == "uninitialised"
    assert arena.explain(arena.alloc(16).numpy().view("S8")).count == 2
    for array in (np.array(["a"]), np.array([None]), np.zeros(0), np.zeros(2, ">f4")):
        assert arena.explain(array).verdict == "unknown"


def test_another_arenas_storage_an_attached_one_and_a_closed_arena(open_arena):
    arena, other = open_arena(debug=True), open_arena()
    assert "another arena" in arena.explain(other.zeros(4)).summary
    arena.publish(name := f"explained-{id(arena)}", {"w": np.array([1, np.nan], np.float32)})
    assert arena.explain(arena.attach(name)["w"]).index == (1,)
    arena.unpublish(name)
    x = arena.zeros(4)
    address, view = x.ptr, raw_view(arena, x)
    arena.close()  # close
    for subject in (x, view, address):
        told = arena.explain(subject)
        assert (told.verdict, tag(told.reclaimed)) == ("reclaimed", "close")


def test_contents_are_left_alone_during_a_capture(arena):
    x = arena.empty(4)
    with arena.capture():
        told = arena.explain(x)
    assert told.verdict == "live"
    assert "unknown" in told.summary


def test_with_poison_off_a_nan_is_not_blamed_on_the_program(open_arena):
    arena = open_arena()
    told = arena.explain(arena.from_array(np.array([np.nan], np.float32)))
    assert told.verdict == "computed-nan"
    assert "poison is off" in told.summary
    assert arena.explain(arena.zeros(4)).verdict == "live"


@pytest.mark.parametrize("pattern", ["nan", "wide"])
def test_a_loss_computed_from_a_stale_view_leads_to_that_view(open_host, mode, pattern):
    arena = open_host(mode=mode, poison=pattern)
    with arena.step():
        cached = arena.zeros(8).numpy()  # cache
    with arena.step():
        leftover = arena.zeros(8).numpy()  # leftover
    loss = (cached * 2 + 1).mean()
    widened = arena.from_array(-cached.astype(np.float64))
    for subject in (loss, float(loss), cached + 1, widened):
        told = arena.explain(subject)
        assert told.verdict == "from-poison"
        assert [tag(each.allocated) for each in told.related] == ["cache", "leftover"]
    assert arena.explain(leftover).verdict == "reclaimed"
    honest = arena.explain(float("nan"))
    assert (honest.verdict, honest.related) == ("computed-nan", ())


def test_torch_views_and_their_slices(open_host, mode):
    torch = pytest.importorskip("torch")
    arena = open_host(mode=mode, quarantine=0)
    stale = arena.zeros((4, 8), "bfloat16").torch()  # old
    arena.reset()
    fresh = arena.empty((4, 8), "bfloat16").torch()  # new
    assert fresh.data_ptr() == stale.data_ptr()
    fresh[:, :6] = 1
    for subject in (stale, stale.T[2:], stale.view(torch.int16).numpy()[1]):
        told = arena.explain(subject)
        assert (told.verdict, tag(told.allocated)) == ("reclaimed", "old")
    told = arena.explain(fresh.T)
    assert (told.verdict, told.count, told.index) == ("uninitialised", 8, (6, 0))
    assert arena.explain(torch.zeros(2) / 0).verdict == "computed-nan"
    with pytest.raises(TypeError, match="dense"):
        arena.explain(torch.empty(2, device="meta"))


def test_any_slice_is_counted_as_numpy_would_however_it_is_cut_up(open_host, monkeypatch):
    monkeypatch.setattr(nan_scan, "_PIECE_BYTES", 96)
    arena, random = open_host(), np.random.default_rng(0)
    for dtype in ("float32", "float64") * 20:
        whole = arena.empty((5, 6, 7), dtype).numpy()
        whole[random.random(whole.shape) < 0.9] = 1
        cuts = tuple(slice(random.integers(4), None, random.choice([1, 2, -1])) for _ in range(3))
        part = whole[cuts].transpose(random.permutation(3))
        places = np.argwhere(np.isnan(part))
        told = arena.explain(part)
        assert (told.count, told.index) == (len(places), tuple(places[0]) if len(places) else None)
