"""Raw views: a storage as a NumPy, CuPy or PyTorch array, with no copy and no checks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from arena_core import _native
from arena_core.devices.cuda.owners import current_streams
from arena_core.errors import ArenaError

if TYPE_CHECKING:
    import numpy as np

    from arena_client.arrays import Dtype
    from arena_client.storage import Storage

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


def _hold(storage: Storage) -> _native.View:
    return _native.View(storage, storage._owner._writable)


def use_on(storage: Storage, stream: object) -> None:
    """Add one of a block's streams, and make it follow what the others have queued."""
    handle = storage._owner._streams.note(stream)
    _join(storage, handle, recorded=handle)


def _lend_to(storage: Storage, stream: object) -> None:
    """Like ``use_on``, for a consumer's stream, which may be destroyed before the block is."""
    streams = storage._owner._streams
    _join(storage, streams.note(stream), recorded=streams.lasting(stream))


def _join(storage: Storage, handle: int, recorded: int) -> None:
    owner = storage._owner
    earlier = owner._engine.streams_of(storage._id)
    owner._engine.record_stream(storage._id, recorded)
    owner._access.order([handle], after=earlier)


def as_numpy(storage: Storage) -> np.ndarray[Any, Any]:
    import numpy as np

    view = _hold(storage)
    if (device := storage._owner._device).ordinal is not None:
        raise ArenaError(
            f"NumPy cannot view memory on {device.name}; use read(), cupy() or torch()"
        )
    return np.ndarray(storage.shape, storage.dtype, view)  # type: ignore[arg-type]


def as_cupy(storage: Storage) -> Any:
    view, ordinal = _hold(storage), storage._owner._device.ordinal
    if ordinal is None:
        raise ArenaError("CuPy cannot view host memory; use numpy() or torch()")
    import cupy

    _lend_to(storage, cupy.cuda.get_current_stream(ordinal))
    memory = cupy.cuda.UnownedMemory(storage._address, storage.nbytes, view, ordinal)
    return cupy.ndarray(storage.shape, storage.dtype, cupy.cuda.MemoryPointer(memory, 0))


def as_torch(storage: Storage) -> Any:
    import torch

    view, ordinal = _hold(storage), storage._owner._device.ordinal
    dtype = getattr(torch, storage.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for {storage.dtype}")
    if ordinal is not None:
        if not torch.backends.cuda.is_built():
            raise ArenaError("this build of PyTorch has no CUDA, so it cannot view GPU memory")
        _lend_to(storage, torch.cuda.current_stream(ordinal))
    # Not every release of PyTorch knows DLPack's fp8 codes, so those travel as bytes.
    as_bytes = storage.dtype.name.startswith("float8")
    code = _UNSIGNED if as_bytes else _dlpack_code(storage.dtype)
    tensor = torch.from_dlpack(_dlpack_source(storage, view, code, True).__dlpack__())
    tensor.untyped_storage()._arena_block = storage._id  # tells explain() whose view this is
    return tensor.view(dtype) if as_bytes else tensor


def dlpack_device(storage: Storage) -> tuple[int, int]:
    ordinal = storage._owner._device.ordinal
    return (_CPU, 0) if ordinal is None else (_CUDA, ordinal)


def _dlpack_code(dtype: Dtype) -> int:
    if dtype.name in _CODES_BY_NAME:
        return _CODES_BY_NAME[dtype.name]
    if dtype.type.__module__ != "numpy" or dtype.char in "gG":
        raise BufferError(f"DLPack has no code for {dtype}")
    return _CODES_BY_KIND[dtype.kind]


def _dlpack_source(storage: Storage, view: _native.View, code: int, writable: bool) -> Any:
    bits, device = 8 * storage.dtype.itemsize, dlpack_device(storage)
    return _native.dlpack_source(
        view, storage._address, storage.shape, code, bits, *device, writable
    )


def as_dlpack(
    storage: Storage,
    stream: int | None,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    here = dlpack_device(storage)
    there = here if dl_device is None else tuple(dl_device)
    if copy or there != here:
        if there != (_CPU, 0) or copy is False:
            raise BufferError("a storage is exported where it is, or as a copy on the CPU")
        export = storage.read().__dlpack__
        return export(max_version=max_version) if max_version else export()
    owner, view = storage._owner, _hold(storage)
    if not owner._writable and (max_version or (0, 0))[0] < 1:
        raise BufferError("this consumer's DLPack cannot be told that the storage is read-only")
    source = _dlpack_source(storage, view, _dlpack_code(storage.dtype), owner._writable)
    if owner._device.ordinal is None:
        if stream not in (None, _NO_ORDERING):
            raise ValueError(f"a host storage is exported with no stream, not {stream!r}")
        if stream is None:  # the consumer has no stream to wait on, so it takes the data as ready
            owner._device.synchronize(owner._engine.streams_of(storage._id))
    elif stream == 0:
        raise ValueError("DLPack does not allow stream 0; the legacy default stream is 1")
    elif stream != _NO_ORDERING:
        _lend_to(storage, _LEGACY_STREAM if stream is None else stream)
    return source.__dlpack__(max_version=max_version)


def cuda_array_interface(storage: Storage) -> dict[str, Any]:
    owner = storage._owner
    if (ordinal := owner._device.ordinal) is None:
        raise AttributeError("a host storage has no __cuda_array_interface__")
    # The consumer holds the storage itself, and never says when it is done. Nor does it name its
    # stream, so those that it is likely to use are recorded.
    storage._mark_exported()
    for stream in current_streams(ordinal):
        _lend_to(storage, stream)
    streams = owner._engine.streams_of(storage._id)
    owner._access.order(streams[:1], after=streams)
    return {
        "version": 3,
        "shape": storage.shape,
        "typestr": storage.dtype.str,
        "data": (storage._address if storage.nbytes else 0, not owner._writable),
        "strides": None,
        "stream": streams[0],
    }
