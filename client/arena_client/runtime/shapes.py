"""Reads shapes and dtypes as the frameworks spell them. NumPy is imported at first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from arena_client.transport.forks import gate
from arena_core._native import MAX_BLOCK_BYTES
from arena_core.sizes import as_count, format_size

if TYPE_CHECKING:
    import numpy as np

    Dtype = np.dtype[Any]

_MOST_AXES = 32


@functools.cache
def import_dtypes() -> None:
    with gate:  # a child forked in the middle of an import would wait for it for ever
        import ml_dtypes  # noqa: F401  # imports NumPy, and teaches it bfloat16 and float8_*


def as_dtype(spelling: Any) -> Dtype:
    """Return a numeric NumPy dtype for NumPy's, PyTorch's or ml_dtypes' name of one."""
    import_dtypes()
    import numpy as np

    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    try:
        dtype: Dtype = np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError) as error:
        raise TypeError(f"{spelling!r} is not a dtype") from error
    if spelling is None or (dtype.kind not in "biufc" and dtype.type.__module__ != "ml_dtypes"):
        raise TypeError(f"storage holds numbers, and {spelling!r} is not a numeric dtype")
    if not dtype.isnative:
        raise TypeError(f"storage is in the machine's byte order, and {dtype.str} is not")
    return dtype


def as_shape(shape: int | Sequence[int], itemsize: int) -> tuple[int, ...]:
    if isinstance(shape, str | bytes) or not (
        hasattr(shape, "__index__") or hasattr(shape, "__iter__")
    ):
        raise TypeError(f"a shape is an integer or a sequence of them, not {shape!r}")
    given: Any = shape
    many = hasattr(given, "__iter__") and getattr(given, "ndim", None) != 0
    extents = tuple(
        as_count(each, "each extent of a shape") for each in (given if many else [given])
    )
    if len(extents) > _MOST_AXES:
        raise ValueError(f"a shape has at most {_MOST_AXES} axes, not {len(extents)}")
    if math.prod(filter(None, extents)) * itemsize > MAX_BLOCK_BYTES:
        raise ValueError(f"shape {extents} is over the limit of {format_size(MAX_BLOCK_BYTES)}")
    return extents
