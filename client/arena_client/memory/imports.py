"""Finds the bytes of any framework's array, to copy them into a storage."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from arena_client.runtime.shapes import as_dtype, import_dtypes
from arena_core.devices.base import Device

if TYPE_CHECKING:
    from arena_client.runtime.shapes import Dtype

_NO_MASKS = "storage has no mask; fill the masked elements first"


def as_pattern(value: Any, dtype: Dtype) -> bytes:
    """Return the bytes of one element."""
    import numpy as np

    given = np.asarray(value)
    if given.ndim or given.dtype.kind in "OUSMm":
        raise TypeError(f"fill() takes one number that fits in {dtype}, not {value!r}")
    if given.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{value!r} is complex, and {dtype} is not")
    with np.errstate(all="ignore"):
        element = given.astype(dtype)
    changed = dtype.kind in "biu" and element.item() != given.item()
    if changed or (np.isfinite(given) and not np.isfinite(element)):
        raise ValueError(f"{value!r} cannot be stored in {dtype}")
    return element.tobytes()


class Source(NamedTuple):
    """An array's elements, in C order and the machine's byte order."""

    address: int
    shape: tuple[int, ...]
    dtype: Dtype
    on_device: bool
    stream: object  # that its producer uses, or None
    array: object  # keeps the memory alive

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def as_source(array: Any, device: Device, dtype: Dtype | None = None) -> Source:
    """Find an array's bytes, copying only if need be. ``dtype`` is for lists and Python numbers."""
    if isinstance(array, Source):
        return array
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return _from_torch(torch, array, device)
    if cupy and isinstance(array, cupy.ndarray):
        if array.device.id != device.ordinal or not array.dtype.isnative:
            return _from_host(array.get(), None)
        dense, stream = array, cupy.cuda.get_current_stream(device.ordinal)
        if not array.flags.c_contiguous:
            with array.device:
                dense = cupy.ascontiguousarray(array)
        return Source(dense.data.ptr, array.shape, as_dtype(array.dtype), True, stream, dense)
    if hasattr(array, "__cuda_array_interface__"):
        return _from_interface(array, device)
    return _from_host(array, dtype)


def _from_torch(torch: Any, tensor: Any, device: Device) -> Source:
    if tensor.layout != torch.strided or tensor.is_meta:
        raise TypeError("only a dense tensor that has data can be stored")
    dtype = as_dtype(tensor.dtype)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    if dense.is_cuda and dense.device.index == device.ordinal:
        stream = torch.cuda.current_stream(dense.device)
        return Source(dense.data_ptr(), tuple(dense.shape), dtype, True, stream, dense)
    dense = dense.cpu()
    return Source(dense.data_ptr(), tuple(dense.shape), dtype, False, None, dense)


def _from_interface(array: Any, device: Device) -> Source:
    interface = array.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), as_dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise TypeError(_NO_MASKS)
    dense = 0 in shape or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
        for axis, stride in enumerate(interface.get("strides") or ())
    )
    if device.host_addressable or not dense:
        raise TypeError(
            f"a {type(array).__name__} in GPU memory must be C-contiguous and go to a GPU arena; "
            "cupy.asarray() lifts both limits"
        )
    return Source(interface["data"][0], shape, dtype, True, interface.get("stream") or 1, array)


def _from_host(array: Any, dtype: Dtype | None) -> Source:
    import_dtypes()
    import numpy as np

    if isinstance(array, bytes):
        array = memoryview(array)
    if (masked := sys.modules.get("numpy.ma")) and masked.is_masked(array):
        raise TypeError(_NO_MASKS)
    plain = type(array) in (list, tuple, range, bool, int, float, complex)
    found = np.asarray(array)
    native = as_dtype(found.dtype if found.dtype.isnative else found.dtype.newbyteorder("="))
    if plain and dtype is not None:
        with np.errstate(all="ignore"):
            lossy = dtype.kind in "biu" and not np.array_equal(found.real.astype(dtype), found)
        if lossy or (native.kind == "c" and dtype.kind != "c"):
            raise TypeError(f"those values cannot be stored in {dtype}")
        native = dtype
    dense = np.asarray(found, native, order="C")
    return Source(dense.ctypes.data, dense.shape, native, False, None, dense)


def address_of(array: Any) -> int:
    """Return the address of the first element of a NumPy, CuPy or PyTorch array."""
    if hasattr(array, "data_ptr"):
        return int(array.data_ptr())
    for name in ("__array_interface__", "__cuda_array_interface__"):
        if hasattr(array, name):
            return int(getattr(array, name)["data"][0])
    raise TypeError(f"expected a storage or an array, not {type(array).__name__}")
