"""The few operations that the demo does differently in NumPy and CuPy."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import numpy as np

import arena_client as ac

_SLOW_SECONDS = 0.2

_SLOW_FILL = r"""
extern "C" __global__ void slow_fill(float* out, int count, float value, long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
  for (int i = 0; i < count; ++i) out[i] = value;
}
"""


class Library:
    name = "NumPy"
    xp: Any = np

    def view(self, storage: ac.Storage) -> Any:
        return storage.numpy()

    def computing(self, arena: ac.Arena) -> contextlib.AbstractContextManager[object]:
        """Return a context in which array operations go on the arena's stream."""
        return contextlib.nullcontext()

    def fill_slowly(self, arena: ac.Arena, view: Any, value: float) -> None:
        """Queue a write on the arena's stream that takes a while to happen."""
        arena.stream.launch(time.sleep, _SLOW_SECONDS)
        arena.stream.launch(view.fill, value)

    def peek(self, view: Any) -> np.ndarray[Any, Any]:
        """Copy to the host without waiting for the arena's stream."""
        return np.array(view)


class _CuPy(Library):
    name = "CuPy"

    def __init__(self, ordinal: int) -> None:
        import cupy

        self.xp = cupy
        cupy.cuda.Device(ordinal).use()

    def view(self, storage: ac.Storage) -> Any:
        return storage.cupy()

    def computing(self, arena: ac.Arena) -> Any:
        if hasattr(self.xp.cuda.Stream, "from_external"):
            return self.xp.cuda.Stream.from_external(arena.stream)
        return self.xp.cuda.ExternalStream(arena.stream.handle)

    def fill_slowly(self, arena: ac.Arena, view: Any, value: float) -> None:
        cycles = np.int64(_SLOW_SECONDS * 2e9)
        with self.computing(arena):
            kernel = self.xp.RawKernel(_SLOW_FILL, "slow_fill")
            kernel((1,), (1,), (view, np.int32(view.size), np.float32(value), cycles))

    def peek(self, view: Any) -> np.ndarray[Any, Any]:
        return np.asarray(view.get(stream=self.xp.cuda.Stream.null))


def library_for(arena: ac.Arena) -> Library:
    if arena.device == "host":
        return Library()
    try:
        return _CuPy(int(arena.device.removeprefix("cuda:")))
    except ImportError as error:
        raise ac.ArenaError(
            "on a GPU it needs CuPy: install the cuda12 or cuda13 extra, or pass --device host"
        ) from error
