"""Storage. The type is native, for speed; what need not be fast is added to it here."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from arena_client import arrays, views
from arena_client.owner import Owner, dead_error
from arena_core import _native
from arena_core.access import Extent
from arena_core.errors import UseAfterFreeError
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
class Storage(_Native):
    """Offsets and lengths count elements, in C order."""

    _owner: Owner

    def read(self, out: Any = None) -> np.ndarray[Any, Any]:
        """Copy to the host, after the sync hooks and all earlier work on the block's streams.

        ``out`` is a C-contiguous array of the same dtype. It has the same shape, or is flat and
        at least as long.
        """
        import numpy as np

        with self._using("read()") as extent:
            target = np.empty(self.shape, self.dtype) if out is None else self._check_out(out)
            self._owner._access.read(extent, target.ctypes.data)
        return target

    def _check_out(self, out: Any) -> np.ndarray[Any, Any]:
        import numpy as np

        array = np.asarray(memoryview(out)) if isinstance(out, bytearray | memoryview) else out
        if not isinstance(array, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if self._dtype is not None and array.dtype != self.dtype:
            raise TypeError(f"out has dtype {array.dtype}, and the storage has {self.dtype}")
        arrays.as_dtype(array.dtype)
        if not (array.flags.c_contiguous and array.flags.writeable):
            raise ValueError("out must be C-contiguous and writable")
        shaped = array.ndim > 1 and self._dtype is not None
        if array.nbytes < self.nbytes or (shaped and array.shape != self.shape):
            raise ValueError(f"out has shape {array.shape}, and the storage has {self.shape}")
        return array

    def write(self, array: Any, offset: int = 0) -> None:
        """Copy an array in, ``offset`` elements along, after all earlier work on the block.

        The array has this storage's dtype, and is flat or consists of whole rows. Storage from
        ``alloc`` has no dtype of its own, and takes the bytes of any array.
        """
        owner = self._owner
        with self._using("write()", writing=True) as whole:
            if isinstance(array, Storage):
                self._check_rows(array.shape, array.dtype)
                start = self._span(offset, array.nbytes).offset - whole.offset
                self._part(start, array.nbytes, array.shape, array.dtype).copy_from(array)
                return
            source = arrays.as_source(array, owner._device, self.dtype)
            self._check_rows(source.shape, source.dtype)
            extent = self._span(offset, source.nbytes)
            if source.on_device:
                owner._access.copy_in(extent, source.address, [owner._streams.note(source.stream)])
            else:
                owner._access.write(extent, source.address)

    def _check_rows(self, shape: tuple[int, ...], dtype: arrays.Dtype) -> None:
        if self._dtype is None:
            return
        if dtype != self.dtype:
            raise TypeError(f"the array has dtype {dtype}, and the storage has {self.dtype}")
        if len(shape) > 1 and self.shape[1:] not in (shape, shape[1:]):
            raise ValueError(f"the array has shape {shape}, and the storage has {self.shape}")

    def _span(self, offset: int, nbytes: int) -> Extent:
        itemsize = self.dtype.itemsize
        start = as_count(offset, "offset") * itemsize
        if start + nbytes > self.nbytes:
            raise ValueError(
                f"{nbytes // itemsize} elements at offset {offset} do not fit in a storage of "
                f"{self.nbytes // itemsize}"
            )
        return Extent(self._id, self._offset + start, nbytes)

    def fill(self, value: Any) -> None:
        """Set every element. On CUDA this is queued, in order with the block's streams."""
        with self._using("fill()", writing=True) as extent:
            self._owner._access.fill(extent, arrays.as_pattern(value, self.dtype))

    def copy_from(self, other: Storage) -> None:
        """Copy a storage of the same dtype and shape, in order with both blocks' streams."""
        if not isinstance(other, Storage):
            raise TypeError(f"copy_from() takes a storage, not {type(other).__name__}; see write()")
        _require_live([(self, "copy_from() into"), (other, "copy_from() of")])
        with self._using("copy_from()", writing=True) as target, other._using("a copy") as source:
            self._check_copy(other)
            ours, theirs = self._owner, other._owner
            if theirs is ours:
                ours._access.copy(target, source)
            elif theirs._device is ours._device:
                with theirs._access.held(source) as address:
                    ours._access.copy_in(target, address, theirs._engine.streams_of(other._id))
            else:
                staged = other.read()
                ours._access.write(target, staged.ctypes.data)

    def _check_copy(self, other: Storage) -> None:
        typed = self._dtype is not None and other._dtype is not None
        if typed and other.dtype != self.dtype:
            raise TypeError(f"cannot copy {other.dtype} into {self.dtype}")
        shaped = len(self.shape) > 1 and len(other.shape) > 1
        if other.nbytes != self.nbytes or (shaped and other.shape != self.shape):
            raise ValueError(f"cannot copy shape {other.shape} into shape {self.shape}")

    def view(self, offset: int, length: int | None = None) -> Storage:
        """Return ``length`` elements, or the rest, as a flat storage that shares this block."""
        with self._using("view()") as whole:
            if length is None:
                length = max(math.prod(self.shape) - as_count(offset, "offset"), 0)
            length = as_count(length, "length")
            part = self._span(offset, length * self.dtype.itemsize)
            return self._part(part.offset - whole.offset, part.nbytes, (length,), self._dtype)

    def pin(self) -> None:
        """Keep the block from every reclaim until a matching ``unpin()``."""
        with self._using("pin()"):
            self._owner._engine.pin(self._id)

    def unpin(self) -> None:
        """Undo one ``pin()``. After the last, a ``free()`` made meanwhile takes effect."""
        with self._using("unpin()"):
            self._owner._engine.unpin(self._id, self._owner._site())

    def persist(self) -> None:
        """Keep the block from every scope exit and reset."""
        with self._using("persist()"):
            self._owner._engine.persist(self._id)

    def record_stream(self, stream: object) -> None:
        """Say that a stream uses the block, so that reads, reuse and poison wait for it."""
        with self._using("record_stream()"):
            views.use_on(self, stream)

    def numpy(self) -> np.ndarray[Any, Any]:
        """Return a raw view, on the host device."""
        return views.as_numpy(self)

    def cupy(self) -> Any:
        """Return a raw view, for use on CuPy's current stream."""
        return views.as_cupy(self)

    def torch(self) -> Any:
        """Return a raw view, for use on PyTorch's current stream."""
        return views.as_torch(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return views.as_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return views.dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return views.cuda_array_interface(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a storage cannot be pickled or copied; read() it, or publish() it")

    def __repr__(self) -> str:
        state = "" if self.alive else ", dead"
        return f"<Storage {self._label()} on {self._owner._device.name}{state}>"

    def _label(self) -> str:
        if self._dtype is None:
            return f"{self.nbytes}-byte"
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @contextlib.contextmanager
    def _using(self, operation: str, *, writing: bool = False) -> Iterator[Extent]:
        if not self.alive:
            raise self._owner._dead(self, operation)
        if writing and not self._owner._writable:
            raise ValueError("an attached array is read-only; copy it with from_array()")
        try:
            yield Extent(self._id, self._offset, self.nbytes)
        except UseAfterFreeError as error:
            if error.findings or self.alive:
                raise
            raise self._owner._dead(self, operation) from None  # it died on the way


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
        raise dead_error(dead)
