"""Allocating storage, and moving bytes in and out of it."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, MIB, bits, on_cuda, on_host, overlap, span

DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex128",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
]


def test_blocks_are_aligned_apart_and_counted_in_units_of_256(arena):
    blocks = [arena.alloc(size) for size in (1, 255, 256, 257, 5000)]
    assert [each.nbytes for each in blocks] == [1, 255, 256, 257, 5000]
    assert {each.ptr % 256 for each in blocks} == {0}
    assert not any(overlap(*pair) for pair in itertools.combinations(map(span, blocks), 2))
    stats = arena.stats()
    assert (stats.live_bytes, stats.live_blocks) == (3 * 256 + 512 + 5120, 5)


def test_sizes_and_shapes_in_their_other_spellings(arena):
    assert arena.alloc("4KiB").nbytes == arena.alloc(np.int64(4096)).nbytes == 4096
    assert arena.empty(5).shape == arena.empty([5], np.float32).shape == (5,)
    assert arena.empty(5).dtype == np.float32
    scalar = arena.zeros((), dtype="float64")
    assert (scalar.nbytes, scalar.read().shape, scalar.read()) == (8, (), 0.0)


def test_every_dtype_is_written_filled_copied_and_read(arena):
    for name in DTYPES:
        values = np.arange(15).reshape(3, 5).astype(getattr(ml_dtypes, name, name))
        x, y = arena.from_array(values), arena.empty((3, 5), name)
        assert (x.shape, x.dtype, x.nbytes) == (values.shape, values.dtype, values.nbytes)
        y.copy_from(x)
        x.fill(1)
        assert y.read().tobytes() == values.tobytes(), name
        assert x.read().tobytes() == np.ones_like(values).tobytes(), name


def test_zeros_clears_what_an_earlier_block_left(arena):
    old = arena.from_array(np.full(999, 7, "uint8"))
    address = old.ptr
    old.free()
    new = arena.zeros(999, "uint8")
    assert new.ptr == address
    assert not new.read().any()


def test_an_array_of_many_chunks_and_segments_survives_the_trip(arena):
    first = arena.alloc(MIB + 256)
    values = np.random.default_rng(0).integers(0, 256, 5 * MIB + 3, "uint8")
    assert np.array_equal(arena.from_array(values).read(), values)
    assert first.alive


def test_strided_and_byte_swapped_arrays_arrive_in_c_order(arena):
    values = np.arange(24, dtype="float32").reshape(4, 6)
    for given in (values.T, values[::2, ::-1], values.astype(">f4")):
        assert np.array_equal(arena.from_array(given).read(), given)


def test_a_write_at_an_offset_leaves_the_rest(arena):
    x = arena.zeros((3, 2), "int32")
    x.write(np.array([[5, 6]], "int32"), offset=2)
    x.write([9], offset=5)
    assert x.read().tolist() == [[0, 0], [5, 6], [0, 9]]


def test_a_fill_stays_inside_a_view_at_any_alignment(arena):
    for dtype, value in (("uint8", 3), ("int16", 0x0102), ("float64", 0.1), ("complex128", 1 + 2j)):
        x, expected = arena.zeros(64, dtype), np.zeros(64, dtype)
        x.view(3, 37).fill(value)
        expected[3:40] = value
        assert np.array_equal(x.read(), expected)


def test_read_takes_a_longer_destination_and_leaves_its_tail(arena):
    out = np.full(5, -1, "int32")
    assert arena.from_array(np.arange(3, dtype="int32")).read(out) is out
    assert out.tolist() == [0, 1, 2, -1, -1]


def test_a_view_shares_its_block_and_keeps_it_alive(arena):
    x = arena.from_array(np.arange(10, dtype="float32"))
    inner = x.view(2, 6).view(1, 2)
    assert (inner.ptr, inner.shape) == (x.ptr + 12, (2,))
    inner.fill(-1)
    assert x.read().tolist() == [0, 1, 2, -1, -1, 5, 6, 7, 8, 9]
    del x
    assert inner.read().tolist() == [-1, -1]
    assert arena.stats().live_blocks == 1
    del inner
    assert arena.stats().live_blocks == 0


def test_copies_between_arenas_and_modes(open_arena):
    source = open_arena(mode="rpc").from_array(np.arange(100.0))
    middle, target = open_arena(mode="lease").empty(100, "float64"), open_arena().empty(100, "f8")
    middle.copy_from(source)
    target.copy_from(middle)
    assert target.read().tolist() == list(range(100))


def test_zero_length_storage_takes_no_memory_and_does_everything(poisoned):
    arena = poisoned
    empty, other, real = (
        arena.zeros((0, 3)),
        arena.from_array(np.empty((0, 3), "f4")),
        arena.alloc(1),
    )
    assert empty.ptr != real.ptr
    assert arena.stats().live_bytes == 256
    empty.fill(1)
    empty.write(np.empty((0, 3), "f4"))
    empty.copy_from(other)
    empty.record_stream(arena.new_stream())
    empty.pin()
    empty.unpin()
    assert empty.read().shape == (0, 3)
    assert empty.view(0, 0).read().size == real.view(1, 0).read().size == arena.alloc(0).nbytes == 0
    empty.free()
    assert (empty.alive, other.alive, real.alive) == (False, True, True)
    arena.reset()
    with pytest.raises(ac.UseAfterFreeError):
        other.read()


@on_host
def test_raw_views_share_the_memory(arena, rig):
    x = arena.zeros((2, 3))
    for value, raw in enumerate((x.numpy(), np.asarray(x), np.from_dlpack(x)), 1):
        assert (raw.ctypes.data, raw.shape, raw.dtype) == (x.ptr, (2, 3), np.float32)
        x.fill(value)
        assert set(raw.flat) == {value}
    x.numpy()[:] = 9
    assert rig.peek(*span(x)) == {bits(9)}
    assert arena.empty(0).numpy().shape == (0,)
    assert arena.zeros(4, "bfloat16").numpy().dtype == ml_dtypes.bfloat16


@on_cuda
def test_gpu_memory_is_offered_to_gpu_libraries_only(arena):
    x = arena.empty((2, KIB))
    assert x.__dlpack_device__() == (2, 0)
    interface = x.__cuda_array_interface__
    assert (interface["data"], interface["shape"]) == ((x.ptr, False), (2, KIB))
    assert interface["stream"] == arena.stream.handle
    with pytest.raises(ac.ArenaError, match="NumPy cannot view"):
        x.numpy()
