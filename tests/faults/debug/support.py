"""What a program's own kernels would do to memory, on either device."""

import linecache
import types

import numpy as np

from arena_core._native import View


def tag(place):
    """Return the comment that ends a place's innermost line, or else the whole line."""
    assert place, "the place is unknown"
    return linecache.getline(place[0].file, place[0].line).rpartition("  # ")[2].strip()


def poke(arena, address, nbytes=1, stream=None):
    """Write through a bare pointer, as a kernel on the arena's stream would."""
    arena._runtime.device.fill(address, nbytes, b"\x55", (stream or arena.stream).handle)


def peek(arena, address, count=1):
    """Read float32 values through a bare pointer."""
    arena._runtime.device.synchronize(None)
    return np.frombuffer(arena._runtime.device.read_bytes(address, 4 * count), np.float32)


class DeviceArray:
    """As much of a CuPy array as ``explain`` looks at. The stand-in cannot run CuPy's kernels."""

    def __init__(self, memory, layout):
        self.data = types.SimpleNamespace(mem=memory)
        self.dtype = layout.dtype
        self._layout = layout  # a NumPy array at the same address, which is never read

    def __getitem__(self, index):
        return DeviceArray(self.data.mem, self._layout[index])

    @property
    def __cuda_array_interface__(self):
        return self._layout.__array_interface__


def array_at(address, shape, dtype="float32"):
    """Return a NumPy array over any address at all. Not to be printed."""
    dtype = np.dtype(dtype)
    interface = {"version": 3, "shape": shape, "typestr": f"|V{dtype.itemsize}"}
    holder = types.SimpleNamespace(__array_interface__=interface | {"data": (address, False)})
    return np.asarray(holder).view(dtype)


def raw_view(arena, storage):
    if arena.device == "host":
        return storage.numpy()
    memory = types.SimpleNamespace(ptr=storage.ptr, _owner=View(storage, True))
    return DeviceArray(memory, array_at(storage.ptr, storage.shape, storage.dtype))
