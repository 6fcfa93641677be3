"""Sizes as people write them."""

from __future__ import annotations

import operator
import re
from fractions import Fraction

from arena_core._native import MAX_BLOCK_BYTES

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ALIGNMENT = 256  # of every block, and the unit in which live bytes are counted

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.I | re.ASCII)


def parse_size(size: int | str, what: str = "size") -> int:
    """Return the bytes in an integer or in text. ``2GB`` is decimal; ``2GiB`` and ``2Gi``, binary.

    Args:
        size: The size.
        what: What to call it in an error.
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match:
            raise ValueError(f"{what} {size!r} is not a size such as 4096, 512MiB or '2 gb'")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        exact = Fraction(number) * (1024 if binary else 1000) ** power
        if not prefix and exact.denominator != 1:
            raise ValueError(f"{what} {size!r} is not a whole number of bytes")
        nbytes = int(exact)
    else:
        nbytes = as_count(size, what)
    if nbytes > MAX_BLOCK_BYTES:
        raise ValueError(f"{what} {size!r} is over the limit of {format_size(MAX_BLOCK_BYTES)}")
    return nbytes


def as_count(number: int, what: str) -> int:
    """Return a non-negative integer of any integer type as an int."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(number).__name__}")
    count = operator.index(number)
    if count < 0:
        raise ValueError(f"{what} must not be negative, got {count}")
    return count


def format_size(nbytes: float) -> str:
    """Write a size in the largest binary unit that it fills, such as ``1.5 MiB``."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.4g} {unit}"
    return f"{nbytes:.0f} B"


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
