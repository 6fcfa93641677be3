"""Bad input gets an error that names the cause, and changes nothing."""

import contextlib
import dataclasses

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import on_cuda, on_host

VALUES = np.arange(6, dtype="float32").reshape(2, 3)


def figures(arena):
    return dataclasses.replace(arena.stats(), rpcs=0)


@pytest.fixture
def x(arena):
    return arena.from_array(VALUES)


@pytest.fixture
def refused(arena, x):
    @contextlib.contextmanager
    def expect(kind, cause):
        before = figures(arena)
        with pytest.raises(kind, match=cause):
            yield
        assert figures(arena) == before
        assert np.array_equal(x.read(), VALUES)

    return expect


def test_negative_absurd_and_malformed_sizes(arena, refused):
    for size, kind, cause in [
        (-1, ValueError, "must not be negative, got -1"),
        (-(1 << 70), ValueError, "must not be negative"),
        (1 << 64, ValueError, "over the limit"),
        ("100000TiB", ValueError, "over the limit"),
        (1 << 45, ac.OutOfMemoryError, "cannot allocate 32 TiB"),
        ("12 parsecs", ValueError, "'12 parsecs' is not a size"),
        ("1.5", ValueError, "not a whole number"),
        (1.0, TypeError, "not float"),
        (True, TypeError, "not bool"),
        (None, TypeError, "not NoneType"),
    ]:
        for call in (arena.alloc, arena.reserve):
            with refused(kind, cause):
                call(size)


def test_wrong_shapes_and_dtypes_to_allocate(arena, refused):
    for shape, dtype, kind, cause in [
        ((2, -1), "float32", ValueError, "must not be negative"),
        ((1 << 32, 1 << 32), "float32", ValueError, "over the limit"),
        ((1,) * 33, "float32", ValueError, "at most 32 axes"),
        ((2.0,), "float32", TypeError, "not float"),
        ("23", "float32", TypeError, "a shape is"),
        (2, "float33", TypeError, "'float33' is not a dtype"),
        (2, object, TypeError, "not a numeric dtype"),
        (2, "U4", TypeError, "not a numeric dtype"),
        (2, ">f4", TypeError, "byte order"),
    ]:
        for call in (arena.empty, arena.zeros):
            with refused(kind, cause):
                call(shape, dtype)
    with refused(TypeError, "not a numeric dtype"):
        arena.from_array(["text"])


def test_wrong_shapes_and_dtypes_to_move(arena, x, refused):
    doubles, turned, short = arena.zeros((2, 3), "float64"), arena.zeros((3, 2)), arena.zeros(5)
    frozen = np.zeros((2, 3), "float32")
    frozen.flags.writeable = False
    for call, argument, kind, cause in [
        (x.write, np.zeros((2, 3)), TypeError, "dtype float64"),
        (x.write, np.zeros((3, 2), "float32"), ValueError, r"shape \(3, 2\)"),
        (x.write, np.zeros(7, "float32"), ValueError, "7 elements at offset 0 do not fit"),
        (x.write, doubles, TypeError, "dtype float64"),
        (x.read, np.zeros((2, 3)), TypeError, "dtype float64"),
        (x.read, np.zeros((3, 2), "float32"), ValueError, r"shape \(3, 2\)"),
        (x.read, np.zeros((3, 2), "float32").T, ValueError, "C-contiguous"),
        (x.read, frozen, ValueError, "writable"),
        (x.read, [0] * 6, TypeError, "not list"),
        (x.copy_from, doubles, TypeError, "cannot copy float64"),
        (x.copy_from, turned, ValueError, "cannot copy shape"),
        (x.copy_from, short, ValueError, "cannot copy shape"),
        (x.copy_from, VALUES, TypeError, "takes a storage"),
        (x.view(0, 4).copy_from, x.view(2, 4), ValueError, "overlap"),
        (x.fill, [1, 2], TypeError, "one number"),
        (x.fill, 1j, TypeError, "complex"),
        (arena.zeros(1, "uint8").fill, 256, ValueError, "cannot be stored in uint8"),
    ]:
        with refused(kind, cause):
            call(argument)


def test_offsets_out_of_range(x, refused):
    one = np.ones(1, "float32")
    for call, cause in [
        (lambda: x.write(one, offset=6), "at offset 6 do not fit"),
        (lambda: x.write(one, offset=-1), "must not be negative"),
        (lambda: x.write(one, offset=1 << 64), "do not fit"),
        (lambda: x.view(0, 2).write(one, offset=2), "do not fit"),
        (lambda: x.view(4, 3), "do not fit"),
        (lambda: x.view(7), "do not fit"),
        (lambda: x.view(-1, 1), "must not be negative"),
        (lambda: x.view(0, -1), "must not be negative"),
    ]:
        with refused(ValueError, cause):
            call()


def test_a_foreign_storage_or_a_thing_that_is_no_stream(arena, open_arena, x, refused):
    foreign = open_arena().alloc(1)
    with arena.scope() as scope:
        with refused(ValueError, "another arena"):
            scope.keep(foreign)
        with refused(TypeError, "not int"):
            scope.keep(x.ptr)
        with refused(ValueError, "not a live block"):
            scope.keep(VALUES)
    for call in (x.record_stream, lambda stream: arena.alloc(1, stream=stream)):
        with refused(TypeError, "is not a .*stream"):
            call("default")
    with refused(TypeError, "must be callable"):
        arena.register_host_access_sync(None)


def test_scopes_closed_out_of_order(arena, refused):
    with arena.scope("outer") as outer:
        held = arena.alloc(1)
        with arena.scope("inner") as inner:
            with refused(ac.ScopeError, "innermost first, and 'outer'"):
                outer.close()
            with refused(ac.ScopeError, "entered once"):
                outer.__enter__()
        with refused(ac.ScopeError, "needs a scope that is open"):
            inner.keep(held)
        assert held.alive
    assert not held.alive
    with refused(ac.ScopeError, "never entered"):
        arena.scope().__exit__(None, None, None)


def test_an_unmatched_unpin(x, refused):
    x.pin()
    x.unpin()
    with refused(ValueError, "unpin without a matching pin"):
        x.unpin()


def test_a_capture_that_was_never_entered(arena, refused):
    with refused(ac.CaptureError, "never entered"):
        arena.capture().release()


@on_cuda
def test_streams_that_cuda_cannot_serve(arena, refused):
    with refused(ValueError, "per-thread default stream"):
        arena.alloc(1, stream=2)
    with refused(TypeError, "for host streams"):
        arena.stream.launch(print)


@on_host
def test_options_to_connect(open_arena, broker):
    for options, kind, cause in [
        ({"mode": "fast"}, ValueError, "'lease' or 'rpc'"),
        ({"quota": "lots"}, ValueError, "quota 'lots' is not a size"),
        ({"quota": -5}, ValueError, "must not be negative"),
        ({"quota": 1}, ValueError, "at least one segment"),
        ({"poison": "green"}, ValueError, "poison must be"),
        ({"poison": False, "debug": True}, ValueError, "needs poison"),
    ]:
        with pytest.raises(kind, match=cause):
            open_arena(name="never", **options)
    assert "never" not in [each.name for each in broker.status().clients]


def test_no_broker_at_the_address(broker, mode):
    nowhere = broker.directory / "nobody.sock"
    with pytest.raises(ac.BrokerUnavailableError, match=f"no broker.*{nowhere}"):
        ac.connect(nowhere, mode=mode)


def test_a_socket_path_that_is_too_long(tmp_path):
    with pytest.raises(ValueError, match="too long"):
        ac.connect(tmp_path / ("x" * 108))


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e6), ("float8_e4m3fn", 1000)])
def test_a_fill_value_that_overflows(arena, dtype, value):
    x = arena.zeros(2, dtype)
    with pytest.raises(ValueError, match="cannot be stored"):
        x.fill(value)
    assert x.read().tolist() == [0, 0]
    x.fill(float("nan"))
    assert np.isnan(x.read()).all()


def test_a_device_with_no_such_name():
    with pytest.raises(ValueError, match="a device is 'host', or a GPU's number or UUID"):
        ac.connect(device="cpu")
