"""Raw views: a storage as a NumPy, CuPy or PyTorch array, with no copy and no checks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from arena_client.memory.handles import Handle, handle_of
from arena_core import _native
from arena_core.devices.cuda.owners import current_streams
from arena_core.errors import ArenaError, PausedError

if TYPE_CHECKING:
    import numpy as np

    from arena_client.runtime.shapes import Dtype

BLOCK_ATTRIBUTE = "_arena_block"  # on a PyTorch storage: the block's id, for explain()

# From dlpack.h.
_CPU, _CUDA = 1, 2
_UNSIGNED = 1
_CODES_BY_KIND = {"i": 0, "u": _UNSIGNED, "f": 2, "c": 5, "b": 6}
_CODES_BY_NAME = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NO_ORDERING, _LEGACY_STREAM = -1, 1


def _require_mapped(this: Handle) -> None:
    if this.owner.access.suspended and this.storage.alive:
        raise PausedError


def _hold(storage: _native.Storage) -> tuple[Handle, _native.View]:
    """Start a raw view, which keeps the memory mapped. It raises if the storage is dead."""
    this = handle_of(storage)
    _require_mapped(this)
    return this, _native.View(storage, this.owner.writable)


def use_on(this: Handle, stream: object, *, may_be_destroyed: bool = True) -> None:
    """Record that a stream uses the block, and order it after the block's other streams."""
    heap, access = this.owner.heap, this.owner.access
    handle, earlier = access.streams.note(stream), heap.streams_of(this.block)
    heap.record_stream(this.block, access.streams.lasting(stream) if may_be_destroyed else handle)
    access.order([handle], after=earlier)


def as_numpy(storage: _native.Storage) -> np.ndarray[Any, Any]:
    """Return a raw view, on the host device."""
    import numpy as np

    this, view = _hold(storage)
    if not (device := this.owner.device).host_addressable:
        raise ArenaError(
            f"NumPy cannot view memory on {device.name}; use read(), cupy() or torch()"
        )
    return np.ndarray(storage.shape, storage.dtype, view)  # type: ignore[arg-type]


def as_cupy(storage: _native.Storage) -> Any:
    """Return a raw view, for use on CuPy's current stream."""
    this, view = _hold(storage)
    if (ordinal := this.owner.device.ordinal) is None:
        raise ArenaError("CuPy cannot view host memory; use numpy() or torch()")
    import cupy

    use_on(this, cupy.cuda.get_current_stream(ordinal))
    memory = cupy.cuda.UnownedMemory(this.address, storage.nbytes, view, ordinal)
    return cupy.ndarray(storage.shape, storage.dtype, cupy.cuda.MemoryPointer(memory, 0))


def as_torch(storage: _native.Storage) -> Any:
    """Return a raw view, for use on PyTorch's current stream."""
    import torch

    this, view = _hold(storage)
    dtype = getattr(torch, storage.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for {storage.dtype}")
    if (ordinal := this.owner.device.ordinal) is not None:
        if not torch.backends.cuda.is_built():
            raise ArenaError("this build of PyTorch has no CUDA, so it cannot view GPU memory")
        use_on(this, torch.cuda.current_stream(ordinal))
    # Not every release of PyTorch knows DLPack's fp8 codes, so those travel as bytes.
    as_bytes = storage.dtype.name.startswith("float8")
    code = _UNSIGNED if as_bytes else _dlpack_code(storage.dtype)
    tensor = torch.from_dlpack(_dlpack_source(view, code, True).__dlpack__())
    setattr(tensor.untyped_storage(), BLOCK_ATTRIBUTE, this.block)
    return tensor.view(dtype) if as_bytes else tensor


def dlpack_device(storage: _native.Storage) -> tuple[int, int]:
    ordinal = handle_of(storage).owner.device.ordinal
    return (_CPU, 0) if ordinal is None else (_CUDA, ordinal)


def _dlpack_code(dtype: Dtype) -> int:
    if dtype.name in _CODES_BY_NAME:
        return _CODES_BY_NAME[dtype.name]
    if dtype.type.__module__ != "numpy" or dtype.char in "gG":
        raise BufferError(f"DLPack has no code for {dtype}")
    return _CODES_BY_KIND[dtype.kind]


def _dlpack_source(view: _native.View, code: int, writable: bool) -> Any:
    storage, address = view.storage, handle_of(view.storage).address
    bits, device = 8 * storage.dtype.itemsize, dlpack_device(storage)
    return _native.dlpack_source(view, address, storage.shape, code, bits, *device, writable)


def as_dlpack(
    storage: _native.Storage,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    here = dlpack_device(storage)
    there = here if dl_device is None else tuple(dl_device)
    if copy or there != here:
        if there != (_CPU, 0) or copy is False:
            raise BufferError("a storage is exported where it is, or as a copy on the CPU")
        export = storage.read().__dlpack__  # type: ignore[attr-defined]
        return export(max_version=max_version) if max_version else export()
    this, view = _hold(storage)
    owner = this.owner
    if not owner.writable and (max_version or (0, 0))[0] < 1:
        raise BufferError("this consumer's DLPack cannot be told that the storage is read-only")
    source = _dlpack_source(view, _dlpack_code(storage.dtype), owner.writable)
    if not owner.device.queues_work:
        if stream not in (None, _NO_ORDERING):
            raise ValueError(f"a host storage is exported with no stream, not {stream!r}")
        if stream is None:  # the consumer has no stream to wait on, so it takes the data as ready
            owner.device.synchronize(owner.heap.streams_of(this.block))
    elif stream == 0:
        raise ValueError("DLPack does not allow stream 0; the legacy default stream is 1")
    elif stream != _NO_ORDERING:
        use_on(this, _LEGACY_STREAM if stream is None else stream)
    return source.__dlpack__(max_version=max_version)


def cuda_array_interface(storage: _native.Storage) -> dict[str, Any]:
    this = handle_of(storage)
    owner = this.owner
    if (ordinal := owner.device.ordinal) is None:
        raise AttributeError("a host storage has no __cuda_array_interface__")
    _require_mapped(this)
    # The consumer holds the storage itself, and never says when it is done. Nor does it name its
    # stream, so those that it is likely to use are recorded.
    _native.mark_exported(storage)
    for stream in current_streams(ordinal):
        use_on(this, stream)
    streams = owner.heap.streams_of(this.block)
    owner.access.order(streams[:1], after=streams)
    return {
        "version": 3,
        "shape": storage.shape,
        "typestr": storage.dtype.str,
        "data": (this.address if storage.nbytes else 0, not owner.writable),
        "strides": None,
        "stream": streams[0],
    }
