"""What CuPy's pool promises about streams and graphs."""

import gc
import warnings

import cupy
import numpy as np

import arena_client
from tests.frameworks.cuda.probing import has_context
from tests.frameworks.cuda.stream_tools import foreign_stream, slow_gpu

MIB = 1 << 20


def _data(value):
    array = cupy.asarray(np.full(1 << 16, value, "float32"))
    cupy.cuda.get_current_stream().synchronize()
    return array


def _copy(target, source):
    target.data.copy_from_async(source.data, source.nbytes)
    return target


def _holds(array, value):
    return bool((array.get() == value).all())


def _external(handle):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return cupy.cuda.ExternalStream(handle)


def a_capture_grows_and_replays_on_another_stream():
    x, (stream, loader) = _data(1), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    with slow_gpu():
        with stream:
            cupy.empty(MIB, "float32")
            stream.begin_capture()
            y = _copy(cupy.empty_like(x), x)
            z = _copy(cupy.empty(20 * MIB, "float32")[: len(x)], y)
            with loader:
                batch = cupy.empty_like(x)
            _copy(batch, z)
            graph = stream.end_capture()
        graph.launch(cupy.cuda.Stream.null)
        cupy.cuda.Stream.null.synchronize()
        cupy.cuda.Device().synchronize()
    assert [each.get()[0] for each in (y, z, batch)] == [1, 1, 1]


def a_freed_array_belongs_to_its_stream():
    result, (side, loader) = _data(0), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    with slow_gpu():
        with side:
            x = _data(1)
        _copy(result, x)
        del x
        side.synchronize()
        with loader:
            batches = [_data(9) for _ in range(16)]
        assert _holds(result, 1) and _holds(batches[0], 9)


def arrays_outlive_their_streams():
    with cupy.cuda.Stream(non_blocking=True):
        arrays = [_data(1)]
    with foreign_stream() as handle, _external(handle):
        arrays.append(_data(1))
        cupy.empty(MIB)
    for _ in range(70):  # more than an arena remembers without a reason
        with cupy.cuda.Stream():
            cupy.empty(1)
    gc.collect()
    assert all(_holds(each, 1) for each in arrays)
    arrays.clear()
    assert _holds(_data(2), 2)


def a_dlpack_consumers_stream_is_destroyed():
    with arena_client.spawn(0, "64MiB", poison=True, debug=False) as arena, slow_gpu():
        for non_blocking in (True, False):
            x, result = arena.from_array(np.ones(MIB, "float32")), cupy.empty(MIB, "float32")
            cupy.cuda.Device().synchronize()
            with foreign_stream(non_blocking) as handle, _external(handle):
                _copy(result, cupy.from_dlpack(x))
            x.free()
            for _ in range(20):
                arena.zeros(MIB, "float32")
            arena.stream.synchronize()
            cupy.cuda.Device().synchronize()
            assert _holds(result, 1)
        assert arena.stats().peak_reserved_bytes <= 8 * MIB


def arrays_are_aligned_to_512_bytes():
    arrays = [cupy.empty(nbytes, "uint8") for nbytes in (1, 256, 257, 700, 70_000) * 3]
    assert {array.data.ptr % 512 for array in arrays} == {0}


def the_first_array_leaves_a_context_current():
    cupy.empty(1)
    assert has_context()
