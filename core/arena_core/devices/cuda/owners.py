"""Finds the framework object that owns a CUDA stream.

DLPack passes a bare handle, and an ExternalStream only wraps one. The program may destroy such a
stream at any time, and the driver's behaviour is undefined if it sees the handle afterwards.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def is_owner(stream: Any) -> bool:
    """Whether the stream lasts for as long as this object is referenced."""
    if hasattr(stream, "stream_id") and hasattr(stream, "cuda_stream"):
        # PyTorch never destroys its own streams. An external one has its handle as its id.
        return bool(stream.stream_id != stream.cuda_stream)
    cupy = sys.modules.get("cupy")
    return not isinstance(stream, int) and not (
        cupy and isinstance(stream, cupy.cuda.ExternalStream)
    )


def current_streams(gpu: int) -> Iterator[Any]:
    """Yield this thread's current stream in each framework that is in use."""
    if cupy := sys.modules.get("cupy"):
        yield cupy.cuda.get_current_stream(gpu)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield torch.cuda.current_stream(gpu)
