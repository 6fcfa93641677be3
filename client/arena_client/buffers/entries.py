"""The checks that publishing and attaching share."""

from __future__ import annotations

import functools
import math

from arena_client.runtime import shapes
from arena_client.runtime.base import Runtime
from arena_core.errors import ArenaError
from arena_core.sizes import as_count
from arena_proto import arena_pb2 as pb

_HIGHEST_VERSION = 2**64 - 1


def shape_and_dtype(entry: pb.Array) -> tuple[tuple[int, ...], shapes.Dtype]:
    """Validate an array's description. The broker checks only that it fits the segment."""
    shape, dtype, nbytes = _parse(tuple(entry.shape), entry.dtype)
    if nbytes != entry.nbytes or entry.offset % dtype.alignment:
        raise ValueError("its size or alignment does not match its shape and dtype")
    return shape, dtype


@functools.lru_cache(256)  # a model's layers repeat a few shapes
def _parse(extents: tuple[int, ...], spelling: str) -> tuple[tuple[int, ...], shapes.Dtype, int]:
    dtype = shapes.as_dtype(spelling)
    shape = shapes.as_shape(extents, dtype.itemsize)
    return shape, dtype, math.prod(shape) * dtype.itemsize


def as_version(number: int, what: str) -> int:
    if (version := as_count(number, what)) > _HIGHEST_VERSION:
        raise ValueError(f"{what} must fit in 64 bits, got {version}")
    return version


def broker_too_old(runtime: Runtime, feature: str) -> ArenaError:
    return ArenaError(
        f"the broker at {runtime.session.path} is too old for {feature}; upgrade and restart it"
    )
