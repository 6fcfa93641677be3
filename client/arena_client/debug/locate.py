"""Finds where the elements of a storage, an array or an address lie, without touching them."""

from __future__ import annotations

import operator
import sys
from typing import Any, NamedTuple

import numpy as np

from arena_client.debug.nan_scan import Layout
from arena_client.memory.exports import BLOCK_ATTRIBUTE
from arena_client.memory.handles import handle_of
from arena_client.memory.storage import Storage
from arena_client.runtime.owner import label_of
from arena_client.runtime.shapes import as_dtype
from arena_core._native import Storage as NativeStorage
from arena_core._native import View

_LONGEST_CHAIN = 64  # how many `.base` links are followed


class Subject(NamedTuple):
    label: str
    layout: Layout
    storage: NativeStorage | None = None  # what it is, or is a raw view of
    block: int = 0  # the id of its block, where that is known
    base: int = 0  # the start of the framework's allocation, where that is known
    on_gpu: bool | None = None
    readable: object = None  # host memory that it is known to own, which this keeps alive


def locate(subject: Any) -> Subject:
    subject = getattr(subject, "blocking", subject)  # what aio wraps
    torch = sys.modules.get("torch")
    if isinstance(subject, Storage):
        handle = handle_of(subject)
        layout = Layout.dense(handle.address, subject.shape, subject.dtype)
        return Subject(f"this {label_of(subject)} storage", layout, subject, handle.block)
    if isinstance(subject, int | np.integer) and not isinstance(subject, bool):
        return _from_address(operator.index(subject))
    if isinstance(subject, float | np.generic):
        return _from_scalar(subject)
    if isinstance(subject, np.ndarray | memoryview):
        return _from_numpy(np.asarray(subject))
    if torch and isinstance(subject, torch.Tensor):
        return _from_torch(torch, subject)
    if hasattr(subject, "__cuda_array_interface__"):
        return _from_cuda_array(subject)
    raise TypeError(
        f"explain() takes a storage, an array or an address, not {type(subject).__name__}"
    )


def _label(layout: Layout, noun: str) -> str:
    return f"this {layout.dtype}[{', '.join(map(str, layout.shape))}] {noun}"


def _from_address(address: int) -> Subject:
    if not 0 <= address < 1 << 64:
        raise ValueError(f"{address} is not an address")
    return Subject(f"address {address:#x}", Layout.dense(address, (), np.dtype("uint8")))


def _from_scalar(scalar: Any) -> Subject:
    """Copy it to a bytes object, since under the NumPy hook an array would be in the arena."""
    array = np.array(scalar)
    held = np.frombuffer(array.tobytes(), np.uint8)
    layout = Layout.dense(held.ctypes.data, (), array.dtype)
    return Subject(f"this {type(scalar).__name__}", layout, on_gpu=False, readable=held)


def _from_numpy(array: np.ndarray[Any, Any]) -> Subject:
    layout = Layout(array.ctypes.data, array.shape, array.strides, array.dtype)
    found = Subject(_label(layout, "array"), layout, on_gpu=False)
    link: Any = array
    for _ in range(_LONGEST_CHAIN):
        if isinstance(link, View):
            return found._replace(storage=link.storage, block=handle_of(link.storage).block)
        if isinstance(link, np.ndarray) and link.flags.owndata:
            base = link.ctypes.data
            inside = base <= layout.span[0] and layout.span[1] <= base + link.nbytes
            return found._replace(base=base, readable=link if inside else None)
        if (torch := sys.modules.get("torch")) and isinstance(link, torch.Tensor):
            return _from_torch(torch, link)._replace(label=found.label, layout=layout)
        link = link.obj if isinstance(link, memoryview) else getattr(link, "base", None)
    return found


def _from_torch(torch: Any, tensor: Any) -> Subject:
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise TypeError("explain() takes only a dense tensor that has data")
    try:
        dtype = as_dtype(tensor.dtype)
    except TypeError:  # NumPy has no name for it, and its bytes can still be poison
        dtype = np.dtype((np.void, tensor.element_size()))
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    layout = Layout(tensor.data_ptr(), tuple(tensor.shape), strides, dtype)
    memory = tensor.untyped_storage()
    on_host = tensor.device.type == "cpu"
    # Only memory that PyTorch allocated can be resized.
    owned = on_host and memory.resizable() and layout.span[1] <= memory.data_ptr() + memory.nbytes()
    return Subject(
        _label(layout, "tensor"),
        layout,
        block=getattr(memory, BLOCK_ATTRIBUTE, 0),
        base=memory.data_ptr(),
        on_gpu=not on_host,
        readable=memory if owned else None,
    )


def _from_cuda_array(array: Any) -> Subject:
    interface = array.__cuda_array_interface__
    dtype = getattr(array, "dtype", None)
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
    layout = Layout.dense(interface["data"][0], tuple(interface["shape"]), dtype)
    if strides := interface.get("strides"):
        layout = layout._replace(strides=tuple(strides))
    memory = getattr(getattr(array, "data", None), "mem", None)  # CuPy's
    found = Subject(_label(layout, "array"), layout, base=getattr(memory, "ptr", 0), on_gpu=True)
    if isinstance(view := getattr(memory, "_owner", None), View):
        return found._replace(storage=view.storage, block=handle_of(view.storage).block)
    return found
