"""Storage. The type is native, for speed, and this module adds its slower methods to it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from arena_client.memory import exports, imports
from arena_client.memory.handles import Handle, handle_of, using
from arena_client.runtime import shapes
from arena_client.runtime.base import Runtime
from arena_client.runtime.owner import dead_operands_error, label_of
from arena_core import _native
from arena_core.access import Extent
from arena_core.interrupts import uninterrupted, uninterrupted_methods
from arena_core.sizes import as_count

if TYPE_CHECKING:
    import numpy as np

    _Native = _native.Storage
else:
    _Native = object

T = TypeVar("T", bound=type)


def _extends_native(methods: T) -> T:
    for name, member in vars(methods).items():
        if callable(member) or isinstance(member, property):
            setattr(_native.Storage, name, member)
    return _native.Storage  # type: ignore[return-value]


@_extends_native
@uninterrupted_methods(but=["pin"])
class Storage(_Native):
    """Offsets and lengths count elements, in C order."""

    def read(self, out: Any = None) -> np.ndarray[Any, Any]:
        """Copy to the host, after the sync hooks and all earlier work on the block's streams.

        ``out`` is a C-contiguous array of the same dtype. It has the same shape, or is flat and
        at least as long.
        """
        import numpy as np

        with using(self, "read()") as this:
            target = np.empty(self.shape, self.dtype) if out is None else _check_out(this, out)
            this.owner.access.read(this.extent, target.ctypes.data)
        return target

    def write(self, array: Any, offset: int = 0) -> None:
        """Copy an array in, ``offset`` elements along, after all earlier work on the block.

        The array has this storage's dtype, and is flat or consists of whole rows. Storage from
        ``alloc`` has no dtype of its own, and takes the bytes of any array.
        """
        with using(self, "write()", writing=True) as this:
            access = this.owner.access
            if isinstance(array, Storage):
                _check_rows(this, array.shape, array.dtype)
                start = _span(this, offset, array.nbytes).offset - this.offset
                _native.part(self, start, array.nbytes, array.shape, array.dtype).copy_from(array)
                return
            source = imports.as_source(array, this.owner.device, self.dtype)
            _check_rows(this, source.shape, source.dtype)
            extent = _span(this, offset, source.nbytes)
            if source.on_device:
                access.copy_in(extent, source.address, [access.streams.note(source.stream)])
            else:
                access.write(extent, source.address)

    def fill(self, value: Any) -> None:
        """Set every element. On CUDA this is queued, in order with the block's streams."""
        with using(self, "fill()", writing=True) as this:
            this.owner.access.fill(this.extent, imports.as_pattern(value, self.dtype))

    def copy_from(self, other: Storage) -> None:
        """Copy a storage of the same dtype and shape, in order with both blocks' streams."""
        if not isinstance(other, Storage):
            raise TypeError(f"copy_from() takes a storage, not {type(other).__name__}; see write()")
        _require_live([(self, "copy_from() into"), (other, "copy_from() of")])
        with using(self, "copy_from()", writing=True) as target, using(other, "a copy") as source:
            _check_copy(target, source)
            ours, theirs = target.owner, source.owner
            if theirs is ours:
                ours.access.copy(target.extent, source.extent)
            elif theirs.device is ours.device:
                with theirs.access.held(source.extent) as address:
                    streams = theirs.heap.streams_of(source.block)
                    ours.access.copy_in(target.extent, address, streams)
            else:
                staged = other.read()
                ours.access.write(target.extent, staged.ctypes.data)

    def view(self, offset: int, length: int | None = None) -> Storage:
        """Return ``length`` elements, or the rest, as a flat storage that shares this block."""
        with using(self, "view()") as this:
            if length is None:
                length = max(math.prod(self.shape) - as_count(offset, "offset"), 0)
            length = as_count(length, "length")
            part = _span(this, offset, length * self.dtype.itemsize)
            dtype = self.dtype if this.typed else None
            return _native.part(self, part.offset - this.offset, part.nbytes, (length,), dtype)

    def pin(self) -> _Pin:
        """Protect the block from every reclaim until a matching ``unpin()``.

        ``with storage.pin():`` makes that call at the end of its body.
        """
        pin = _Pin(self)
        try:
            pin.make()
        except BaseException:  # Ctrl-C arrives here, before a `with` statement has the pin
            pin.__exit__()
            raise
        return pin

    def unpin(self) -> None:
        """Undo one ``pin()``. After the last, a ``free()`` made meanwhile takes effect."""
        with using(self, "unpin()") as this:
            this.owner.heap.unpin(this.block, this.owner.site())

    def persist(self) -> None:
        """Protect the block from every scope exit and reset."""
        with using(self, "persist()") as this:
            this.owner.heap.persist(this.block)

    def record_stream(self, stream: object) -> None:
        """Say that a stream uses the block, so that reads, reuse and poison wait for it."""
        with using(self, "record_stream()") as this:
            exports.use_on(this, stream, may_be_destroyed=False)

    numpy = exports.as_numpy
    cupy = exports.as_cupy
    torch = exports.as_torch
    __dlpack__ = exports.as_dlpack
    __dlpack_device__ = exports.dlpack_device
    __cuda_array_interface__ = property(uninterrupted(exports.cuda_array_interface))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a storage cannot be pickled or copied; read() it, or publish() it")

    def __repr__(self) -> str:
        state = "" if self.alive else ", dead"
        return f"<Storage {label_of(self)} on {handle_of(self).owner.device.name}{state}>"


_native.set_storage_exporter(Storage.numpy)


@uninterrupted_methods()
class _Pin:
    """A pin that ``pin()`` has made. It is undone only if it is used in a ``with`` statement."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._made = self._entered = False

    def make(self) -> None:
        with using(self._storage, "pin()") as this:
            this.owner.heap.pin(this.block)
            self._made = True

    def __enter__(self) -> Storage:
        if self._entered:
            raise ValueError("a pin is entered once; call pin() again")
        self._entered = True
        return self._storage

    def __exit__(self, *_: object) -> None:
        if self._made and self._storage.alive:  # the arena may have closed
            self._storage.unpin()


def _check_out(this: Handle, out: Any) -> np.ndarray[Any, Any]:
    import numpy as np

    storage = this.storage
    array = np.asarray(memoryview(out)) if isinstance(out, bytearray | memoryview) else out
    if not isinstance(array, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if this.typed and array.dtype != storage.dtype:
        raise TypeError(f"out has dtype {array.dtype}, and the storage has {storage.dtype}")
    shapes.as_dtype(array.dtype)
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise ValueError("out must be C-contiguous and writable")
    shaped = array.ndim > 1 and this.typed
    if array.nbytes < storage.nbytes or (shaped and array.shape != storage.shape):
        raise ValueError(f"out has shape {array.shape}, and the storage has {storage.shape}")
    return array


def _check_rows(this: Handle, shape: tuple[int, ...], dtype: shapes.Dtype) -> None:
    storage = this.storage
    if this.typed and dtype != storage.dtype:
        raise TypeError(f"the array has dtype {dtype}, and the storage has {storage.dtype}")
    if this.typed and len(shape) > 1 and storage.shape[1:] not in (shape, shape[1:]):
        raise ValueError(f"the array has shape {shape}, and the storage has {storage.shape}")


def _check_copy(target: Handle, source: Handle) -> None:
    ours, theirs = target.storage, source.storage
    if target.typed and source.typed and theirs.dtype != ours.dtype:
        raise TypeError(f"cannot copy {theirs.dtype} into {ours.dtype}")
    shaped = len(ours.shape) > 1 and len(theirs.shape) > 1
    if theirs.nbytes != ours.nbytes or (shaped and theirs.shape != ours.shape):
        raise ValueError(f"cannot copy shape {theirs.shape} into shape {ours.shape}")


def _span(this: Handle, offset: int, nbytes: int) -> Extent:
    itemsize = this.storage.dtype.itemsize
    start = as_count(offset, "offset") * itemsize
    if start + nbytes > this.storage.nbytes:
        raise ValueError(
            f"{nbytes // itemsize} elements at offset {offset} do not fit in a storage of "
            f"{this.storage.nbytes // itemsize}"
        )
    return Extent(this.block, this.offset + start, nbytes)


def zeroed(storage: Storage) -> Storage:
    """Clear a storage that has just been allocated, and return it."""
    with using(storage, "zeros()") as this:  # another thread may reclaim it meanwhile
        this.owner.access.fill(this.extent, b"\0", fresh=True)
    return storage


def copy_of(runtime: Runtime, array: Any, **placement: Any) -> Storage:
    source = array if isinstance(array, Storage) else imports.as_source(array, runtime.device)
    storage: Storage = runtime.empty(source.shape, source.dtype, **placement)
    try:
        storage.write(source)
    except BaseException:
        storage.free()  # or the traceback would keep the block alive
        raise
    return storage


def require_live(*storages: Storage, **named: Storage) -> None:
    """Check operands before a kernel of your own uses their pointers.

    Raises:
        UseAfterFreeError: It names each dead one, by its keyword or its position from 0.
    """
    given = [*enumerate(storages), *((repr(key), each) for key, each in named.items())]
    operands = [(name, getattr(each, "blocking", each)) for name, each in given]  # aio's too
    for name, each in operands:
        if not isinstance(each, Storage):
            raise TypeError(f"operand {name} must be a storage, not {type(each).__name__}")
    _require_live([(each, f"operand {name} is") for name, each in operands])


def _require_live(uses: list[tuple[Storage, str]]) -> None:
    if dead := [use for use in uses if not use[0].alive]:
        raise dead_operands_error(dead)
