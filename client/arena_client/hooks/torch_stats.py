"""Answers PyTorch's memory statistics, which a pluggable allocator lacks, from the arena's."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from arena_client.hooks.growth import engine_of
from arena_core._native import COUNTERS
from arena_core.errors import OutOfMemoryError

if TYPE_CHECKING:
    from arena_client.arena import Arena

# Each of PyTorch's figures, and the counters that give its current and its peak value.
_LIVE, _BLOCKS = ("live_bytes", "peak_live_bytes"), ("live_blocks", "live_blocks")
_FIGURES = {
    "allocated_bytes": _LIVE,
    "active_bytes": _LIVE,
    "requested_bytes": _LIVE,
    "reserved_bytes": ("reserved_bytes", "peak_reserved_bytes"),
    "allocation": _BLOCKS,
    "active": _BLOCKS,
    "segment": ("segments", "segments"),
}
_UNUSED_FIGURES = ("inactive_split", "inactive_split_bytes")
_UNUSED_COUNTS = (
    "num_alloc_retries",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
)


def _figure(current: int = 0, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": 0, "freed": 0}


def _by_pool(current: int = 0, peak: int = 0) -> dict[str, dict[str, int]]:
    return {"all": _figure(current, peak), "large_pool": _figure(), "small_pool": _figure()}


class Statistics:
    def __init__(self, arenas: Mapping[int, Arena]) -> None:
        self._arenas = arenas
        self._refusals: Counter[int] = Counter()
        self._earlier_peaks: Counter[Arena] = Counter()

    def install(self, torch: Any) -> None:
        """Replace the private functions, so that public ones already imported by name follow."""
        torch._C._cuda_memoryStats = torch._C._accelerator_getDeviceStats = self._read
        torch._C._cuda_resetPeakMemoryStats = self._reset_peaks
        torch._C._accelerator_resetPeakStats = self._reset_peaks
        torch._C._cuda_resetAccumulatedMemoryStats = self._reset_accumulated
        torch._C._accelerator_resetAccumulatedStats = self._reset_accumulated
        # torch.accelerator goes on asking the allocator that was replaced, which never starts.
        torch._C._accelerator_isAllocatorInitialized = torch.cuda.is_initialized
        torch._C._accelerator_emptyCache = torch.cuda.empty_cache

    def peak_before_reset(self, arena: Arena) -> int:
        return self._earlier_peaks[arena]

    @contextlib.contextmanager
    def counting_refusals(self, gpu: int) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError:
            self._refusals[gpu] += 1
            raise

    def _read(self, gpu: int) -> dict[str, Any]:
        arena = self._arenas.get(gpu)
        counters = arena._engine.counters() if arena else dict.fromkeys(COUNTERS, 0)
        return {
            **{
                name: _by_pool(counters[current], counters[peak])
                for name, (current, peak) in _FIGURES.items()
            },
            **{name: _by_pool() for name in _UNUSED_FIGURES},
            **dict.fromkeys(_UNUSED_COUNTS, 0),
            "oversize_allocations": _figure(),
            "oversize_segments": _figure(),
            "max_split_size": -1,
            "num_ooms": self._refusals[gpu],
        }

    def _reset_peaks(self, gpu: int) -> None:
        if arena := self._arenas.get(gpu):
            heap = engine_of(arena).heap
            self._earlier_peaks |= Counter({arena: heap.counters()["peak_live_bytes"]})
            heap.reset_peaks()

    def _reset_accumulated(self, gpu: int) -> None:
        self._refusals[gpu] = 0
