"""Sorts an array's elements into poison, NaNs that came from poison, and other NaNs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Index = tuple[int, ...]

_PIECE_BYTES = 16 << 20  # so that a large tensor is never copied to the host whole
_GPU_NAN_16 = 0x7FFF  # what CUDA's arithmetic gives in float16 and bfloat16


class Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]

    @classmethod
    def dense(cls, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Layout:
        strides = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        return cls(address, shape, tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> tuple[int, int]:
        """The lowest address, and one past the highest."""
        if not self.size:
            return self.address, self.address
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + self.dtype.itemsize


class Tally(NamedTuple):
    total: int = 0
    first: Index | None = None  # in C order

    def plus(self, mask: Array, origin: Index) -> Tally:
        if not (found := int(np.count_nonzero(mask))):
            return self
        within = np.unravel_index(int(mask.argmax()), mask.shape)
        first = tuple(int(a + b) for a, b in zip(origin, within, strict=True))
        return Tally(self.total + found, first if self.first is None else min(first, self.first))


class NanCounts(NamedTuple):
    poison: Tally = Tally()
    derived: Tally = Tally()  # poison that was negated, or converted to another width
    other_nans: Tally = Tally()


def count_nans(
    layout: Layout, read: Callable[[int, Array], None], word: int, on_gpu: bool
) -> NanCounts:
    """Count elements. ``read(address, out)`` fetches whole aligned words, where it can.

    ``out`` arrives full of poison, which is right for the padding after a block's last byte.
    """
    counts = NanCounts()
    for piece, origin in _pieces(layout, (0,) * len(layout.shape)) if layout.size else ():
        low, high = piece.span
        start = low - low % 4
        words = np.full(-((start - high) // 4), word, np.uint32)
        read(start, words.view(np.uint8))
        masks = _classify(piece._replace(address=piece.address - start), words, word, on_gpu)
        counts = NanCounts(*(t.plus(mask, origin) for t, mask in zip(counts, masks, strict=True)))
    return counts


def _pieces(layout: Layout, origin: Index) -> Iterator[tuple[Layout, Index]]:
    low, high = layout.span
    if layout.size == 1 or max(high - low, layout.size * layout.dtype.itemsize) <= _PIECE_BYTES:
        yield layout, origin
        return
    axes = [axis for axis, extent in enumerate(layout.shape) if extent > 1]
    axis = max(axes, key=lambda each: abs(layout.strides[each]))
    half = layout.shape[axis] // 2
    for skipped, extent in ((0, half), (half, layout.shape[axis] - half)):
        part = layout._replace(
            address=layout.address + skipped * layout.strides[axis],
            shape=(*layout.shape[:axis], extent, *layout.shape[axis + 1 :]),
        )
        yield from _pieces(part, (*origin[:axis], origin[axis] + skipped, *origin[axis + 1 :]))


def _classify(layout: Layout, words: Array, word: int, on_gpu: bool) -> tuple[Array, ...]:
    """Return a mask for each field of NanCounts. The layout's address is relative to ``words``."""
    dtype = layout.dtype
    if dtype.kind == "c":
        half = np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")
        pairs = Layout(layout.address, (*layout.shape, 2), (*layout.strides, half.itemsize), half)
        masks = _classify(pairs, words, word, on_gpu)
        poison, derived, nans = (np.asarray(mask.any(-1)) for mask in masks)
        return poison, derived & ~poison, nans & ~poison & ~derived

    def over(buffer: Array, element: Any, along: int = 0) -> Array:
        return np.ndarray(layout.shape, element, buffer, layout.address + along, layout.strides)

    nothing = np.zeros(layout.shape, bool)
    is_float = dtype.kind == "f" or dtype.type.__module__ == "ml_dtypes"
    with np.errstate(invalid="ignore"):
        nans = np.asarray(np.isnan(over(words, dtype))) if is_float else nothing
    if not word:
        return nothing, nothing, nans

    # An element narrower than a word matches by chance too often, so its whole word must match.
    intact = np.repeat(words == word, 4)
    poison = ~nothing
    for along in {*range(0, dtype.itemsize, 4), max(dtype.itemsize - 1, 0)}:
        poison = poison & over(intact, bool, along)
    if dtype.itemsize == 2 and not (on_gpu and word >> 16 == _GPU_NAN_16):
        poison = poison | (nans & (over(words, np.uint16) == word >> 16))
    derived = nothing
    if dtype in (np.float32, np.float64):
        derived = np.isin(_payloads(over(words, dtype)), _poison_payloads(word, dtype)) & ~poison
    return poison, derived, nans & ~poison & ~derived


def _payloads(floats: Array) -> Array:
    unsigned = np.dtype(f"u{floats.itemsize}")
    return np.asarray(floats.view(unsigned) & unsigned.type(np.iinfo(unsigned).max >> 1))


def _poison_payloads(word: int, dtype: np.dtype[Any]) -> Array:
    """Return what poison becomes as ``dtype``. A CPU keeps a NaN's payload through arithmetic."""
    poison = np.full(2, word, np.uint32)
    sources: list[Array] = [poison.view(np.float32), poison.view(np.float64)]
    return _payloads(np.concatenate([each.astype(dtype) for each in sources]))
