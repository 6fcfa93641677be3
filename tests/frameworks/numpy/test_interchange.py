"""DLPack, __cuda_array_interface__, the buffer protocol, and arrays of every layout."""

import gc
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import arena_client as ac
from arena_client.memory.handles import handle_of
from tests.support.programs import output, python
from tests.support.rig import KIB, bits, rig_for, span

BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
TENSOR = torch.arange(24.0).reshape(2, 3, 4)
COMPLEX = torch.tensor([1 + 2j, 3 - 4j])

NUMPY_ARRAYS = [
    BASE[:, ::2, 1::2],
    BASE[::-1, :, ::-1],
    np.asfortranarray(BASE),
    BASE.astype(">f4"),
    np.asfortranarray(BASE.astype(">c16")),
    np.broadcast_to(np.int16(7), (3, 5)),  # read-only
    np.frombuffer(bytes(range(17)), np.int32, offset=1),  # unaligned
    np.array(2.5),
    np.array(3, ">i2"),
    np.float16(1.5),
    np.empty((0, 3), np.int8),
    BASE > 5,
    BASE.astype(ml_dtypes.bfloat16).T,
]
TENSORS = [
    (TENSOR.permute(2, 0, 1)[::2], BASE.transpose(2, 0, 1)[::2]),
    (TENSOR[1, 2, 3], BASE[1, 2, 3]),
    (TENSOR[0, 0, :1].expand(5), np.zeros(5, np.float32)),
    (TENSOR.bfloat16().mT, BASE.astype(ml_dtypes.bfloat16).swapaxes(1, 2)),
    (TENSOR.to(torch.float8_e4m3fn), BASE.astype(ml_dtypes.float8_e4m3fn)),
    (torch.nn.Parameter(TENSOR), BASE),
    (COMPLEX.conj(), np.array([1 - 2j, 3 + 4j], np.complex64)),
    (COMPLEX.conj().imag, np.array([-2, 4], np.float32)),
    (torch.empty(0, 2), np.empty((0, 2), np.float32)),
]


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert found.tolist() == expected.tolist()


def test_from_array_and_write_take_every_layout(arena):
    for given, expected in [*((each, each) for each in NUMPY_ARRAYS), *TENSORS]:
        copy = arena.from_array(given)
        assert_same(copy.read(), expected)
        blank = arena.zeros(copy.shape, copy.dtype)
        blank.write(given)
        assert_same(blank.read(), expected)


@pytest.mark.parametrize(
    "given",
    [
        np.array(["a"]),
        np.array([None]),
        np.zeros(2, "i4,f4"),
        np.ma.masked_array([1.0, 2.0], [True, False]),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
    ],
    ids=["text", "objects", "records", "masked", "sparse", "meta"],
)
def test_what_is_not_plain_numbers_is_refused(open_host, given):
    arena = open_host()
    with pytest.raises(TypeError):
        arena.from_array(given)
    assert arena.stats().live_blocks == 0


VIEWS = {
    "numpy()": lambda x: x.numpy(),
    "torch()": lambda x: x.torch(),
    "numpy.from_dlpack": np.from_dlpack,
    "torch.from_dlpack": torch.from_dlpack,
    "asarray": np.asarray,
    "memoryview": memoryview,
}


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_a_host_view_shares_memory_and_holds_the_storage(open_host, mode, view_of):
    arena = open_host(mode=mode, poison=True)
    storage = arena.from_array(BASE)
    view = view_of(storage)
    view[1, 2, 3] = -1.0
    assert storage.read()[1, 2, 3] == -1 and tuple(view.shape) == BASE.shape
    assert view_of(storage.view(5, 2)).tolist() == [5, 6]
    del storage
    assert arena.stats().live_blocks == 1 and view[0, 0, 1] == 1
    del view
    gc.collect()
    assert arena.stats().live_blocks == 0

    for shape in ((), (0, 3)):
        assert tuple(view_of(arena.zeros(shape)).shape) == shape
    (dead := arena.empty(4)).free()
    with pytest.raises(ac.UseAfterFreeError):
        view_of(dead)


@pytest.mark.parametrize(
    "name", ["bool", "int8", "uint16", "float16", "bfloat16", "complex64", "float8_e5m2"]
)
def test_torch_views_have_the_dtype(open_host, name):
    storage = open_host().empty(3, getattr(torch, name))
    storage.fill(1)
    assert storage.torch().dtype == getattr(torch, name) and storage.torch().tolist() == [1] * 3
    assert torch.from_dlpack(storage).dtype == getattr(torch, name)


def test_a_host_export_waits_for_the_blocks_stream(open_host):
    arena = open_host()
    storage = arena.zeros(KIB)
    rig_for(arena._runtime.device).slow_write(arena.stream, storage, 3)
    assert (np.from_dlpack(storage) == 3).all()


def test_dlpack_copies_only_if_asked(open_host, open_cuda):
    assert (np.from_dlpack(open_cuda().from_array(BASE), device="cpu") == BASE).all()
    storage = open_host().from_array(BASE)
    assert np.from_dlpack(storage, copy=False).ctypes.data == storage.ptr
    copy = np.from_dlpack(storage, copy=True)
    assert copy.ctypes.data != storage.ptr and (copy == BASE).all()


def test_dlpack_refusals_hold_nothing(open_host, open_cuda):
    host, cuda = open_host().empty(4), open_cuda().empty(4)
    assert (host.__dlpack_device__(), cuda.__dlpack_device__()) == ((1, 0), (2, 0))
    for storage, options, error in [
        (host, {"stream": 5}, ValueError),
        (host, {"dl_device": (2, 0)}, BufferError),
        (cuda, {"stream": 0}, ValueError),
        (cuda, {"stream": -2}, TypeError),
        (cuda, {"copy": True}, BufferError),
    ]:
        with pytest.raises(error):
            storage.__dlpack__(**options)
    cuda.__dlpack__()  # never consumed
    gc.collect()
    assert handle_of(host).owner.heap.holders() == handle_of(cuda).owner.heap.holders() == 0
    assert not hasattr(host, "__cuda_array_interface__")
    for view_of in (memoryview, np.asarray):
        with pytest.raises(ac.ArenaError, match="NumPy cannot view"):
            view_of(cuda)


def test_a_dlpack_consumers_stream_follows_the_producer_and_delays_poison(open_cuda, rig, streams):
    arena, consumer = open_cuda(poison=True), streams[0]
    storage, result = arena.empty(KIB), arena.empty(KIB, stream=consumer)
    rig.finish()
    rig.slow_write(arena.stream, storage, 2)
    storage.__dlpack__(stream=consumer.handle)
    rig.copy(consumer, result, storage)
    consumer.synchronize()
    assert rig.peek(*span(result)) == {bits(2)}
    rig.slow_write(consumer, result, 0)
    rig.copy(consumer, result, storage)
    storage.free()
    arena.stream.synchronize()
    assert (result.read() == 2).all()


def test_the_cuda_array_interface_names_a_stream_that_covers_all(open_cuda, rig, streams):
    arena = open_cuda()
    storage = arena.empty((4, 64))
    storage.record_stream(streams[0])
    rig.slow_write(streams[0], storage, 2)
    interface = storage.__cuda_array_interface__
    assert (interface["version"], interface["shape"], interface["typestr"]) == (3, (4, 64), "<f4")
    assert interface["data"] == (storage.ptr, False)
    rig.device.synchronize([interface["stream"]])
    assert rig.peek(*span(storage)) == {bits(2)}
    assert arena.empty(0).__cuda_array_interface__["data"][0] == 0
    assert storage.view(4, 0).__cuda_array_interface__["data"][0] == 0


def test_a_foreign_cuda_array_is_read_after_its_stream(open_cuda, open_host, rig, streams):
    arena = open_cuda()
    memory = arena.zeros(6)
    rig.finish()
    rig.slow_write(streams[0], memory, 2)

    def foreign(**changes):
        interface = {"version": 3, "typestr": "<f4", "shape": (1, 6), "strides": (400, 4)}
        interface |= {"data": (memory.ptr, True), "stream": streams[0].handle}
        return SimpleNamespace(__cuda_array_interface__=interface | changes)

    assert arena.from_array(foreign()).read().tolist() == [[2] * 6]
    for changes in ({"shape": (2, 3), "strides": (4, 8)}, {"mask": foreign()}):
        with pytest.raises(TypeError):
            arena.from_array(foreign(**changes))
    with pytest.raises(TypeError, match="GPU"):
        open_host().from_array(foreign())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda-fd"])
def test_gpu_arrays_in_and_views_out(arena):
    import cupy

    on_gpu = [(cupy.asarray(BASE)[:, ::2, ::-1], BASE[:, ::2, ::-1])]
    on_gpu += [(cupy.asfortranarray(cupy.asarray(BASE)), BASE)]
    on_gpu += [(given.cuda(), expected) for given, expected in TENSORS]
    for given, expected in on_gpu:
        assert_same(arena.from_array(given).read(), expected)
    for view_of in (
        lambda x: x.cupy(),
        lambda x: x.torch(),
        cupy.from_dlpack,
        torch.from_dlpack,
        cupy.asarray,
    ):
        storage = arena.empty(KIB)
        storage.fill(1)
        view = view_of(storage)
        view += 1
        assert (storage.read() == 2).all()


FORK_DURING_IMPORT = """
import os, signal, sys, threading, time
from arena_client.memory import imports as arrays

def slow(event, arguments):
    if event == "import" and arguments[0].startswith("ml_dtypes.") and not importing.is_set():
        importing.set()
        time.sleep(0.3)

importing = threading.Event()
sys.addaudithook(slow)
threading.Thread(target=arrays.as_dtype, args=["float32"]).start()
importing.wait()
if not os.fork():
    signal.alarm(20)
    os._exit(arrays.as_dtype("bfloat16").itemsize)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_waits_for_the_first_import_of_dtypes():
    assert output(python("-c", FORK_DURING_IMPORT)) == "2\n"
