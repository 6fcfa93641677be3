"""Fills new tensors with a pattern, and finds the elements that still hold it.

A pattern is one 32-bit word, repeated. It is NaN in the tensor's own type if that is a float of 16
bits or more, so arithmetic carries it on. Real data holds every 1-byte and 2-byte integer, so in
those types only eight bytes in a row count as the pattern.

Nothing here waits for a GPU. Callers hide these operators with ``dispatch.unobserved``.
"""

from __future__ import annotations

import ctypes

import torch

from arena_core import _native
from arena_core.policy import POISON_WORDS

_WORD = POISON_WORDS["nan"]
_HALF_WORD = 0x7F957F95  # NaN in float16 and bfloat16, and not one that hardware makes
_NARROW_WORD = 0x7FD5A3C9  # four different bytes, none of them common
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SINGLE_INT32 = 4096  # among more values than this, one may equal the word by chance


def carries_nan(tensor: torch.Tensor) -> bool:
    return bool((tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has ordinary elements in memory that can be scanned."""
    plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return plain and (tensor.is_cpu or tensor.is_cuda) and not tensor._is_zerotensor()


def covers_storage(tensor: torch.Tensor) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride and size != 1:
            if stride != covered:
                return False
            covered *= size
    return bool(covered * tensor.element_size() == tensor.untyped_storage().nbytes())


def word_for(tensor: torch.Tensor) -> int:
    if tensor.element_size() >= 4:
        return _WORD
    return _HALF_WORD if carries_nan(tensor) else _NARROW_WORD


def word_for_new(tensor: torch.Tensor) -> int:
    """Keep the poison that a host arena has put in a new float tensor, since it names the block."""
    if tensor.is_cpu and tensor.element_size() >= 4 and carries_nan(tensor):
        found = ctypes.c_uint32.from_address(tensor.data_ptr()).value
        if found & 0xFFF80000 == _WORD and found != 0x7FFFFFFF:  # the latter is a GPU's own NaN
            return found
    return word_for(tensor)


def fill(tensor: torch.Tensor, word: int, start: int = 0) -> None:
    """Fill a tensor's storage from byte ``start`` on."""
    width = 2 if word == _HALF_WORD else 4
    words = _storage_as(tensor, width)[-(-start // width) :]
    if tensor.is_cpu:  # PyTorch's own fill uses OpenMP, which can hang in a forked child
        _native.fill_words(words.data_ptr(), words.data_ptr() + words.nbytes, word)
        words = words[-1:]  # which may be half of a word
    words.fill_(_repeated(word, width))


def fill_where(tensor: torch.Tensor, word: int, where: torch.Tensor) -> None:
    bits = _bits(tensor)
    bits.masked_fill_(where, _repeated(word, bits.element_size()))


def shows_in_elements(tensor: torch.Tensor, word: int) -> bool:
    """Return whether one element is enough to recognise the pattern."""
    return tensor.element_size() >= 4 or (carries_nan(tensor) and word == _HALF_WORD)


def unwritten_elements(tensor: torch.Tensor, word: int) -> torch.Tensor:
    """Return a mask in the tensor's shape. It needs ``shows_in_elements``."""
    bits = _bits(tensor)
    return bits == _repeated(word, bits.element_size())


def unwritten(tensor: torch.Tensor, word: int) -> torch.Tensor:
    """Return a mask, of any shape, that is true where the tensor holds the pattern."""
    bits = _without_repeats(_bits(tensor))
    width = bits.element_size()
    by_chance = width == 4 and not carries_nan(tensor) and bits.numel() > _MOST_SINGLE_INT32
    if shows_in_elements(tensor, word) and not by_chance:
        return bits == _repeated(word, width)
    in_memory_order = bits.permute(sorted(range(bits.dim()), key=bits.stride, reverse=True))
    flat = in_memory_order.clone(memory_format=torch.contiguous_format).view(-1)
    runs = flat[: flat.numel() - flat.numel() % (8 // width)].view(torch.int64)
    found = runs == _repeated(word, 8)
    for shift in range(8 * width, 32, 8 * width):  # the view may start anywhere in a word
        found |= runs == _repeated((word >> shift | word << (32 - shift)) & 0xFFFFFFFF, 8)
    return found


def nans(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.new_empty(0).set_(tensor.untyped_storage())
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return _without_repeats(values.as_strided(*layout)).isnan()


def _repeated(word: int, width: int) -> int:
    return int.from_bytes((word.to_bytes(4, "little") * 2)[:width], "little", signed=True)


def _storage_as(tensor: torch.Tensor, width: int) -> torch.Tensor:
    empty = torch.empty(0, dtype=_INTEGERS[width], device=tensor.device)
    return empty.set_(tensor.untyped_storage())


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """View the elements as integers. A complex128 is represented by its real part."""
    width = min(tensor.element_size(), 8)
    scale = tensor.element_size() // width
    strides = [stride * scale for stride in tensor.stride()]
    offset = int(tensor.storage_offset()) * scale
    return _storage_as(tensor, width).as_strided(tensor.shape, strides, offset)


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Undo ``expand``, so that a mask is no larger than the memory that it describes."""
    shape = [size if tensor.stride(n) else min(size, 1) for n, size in enumerate(tensor.shape)]
    return tensor.as_strided(shape, tensor.stride())
