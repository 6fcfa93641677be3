"""Answers PyTorch's memory statistics, which a pluggable allocator lacks.

The native hook counts PyTorch's blocks. Segments are counted here, by comparing the arena's
mappings with those seen last: after each growth and trim, and whenever the figures are read.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native, address_space
from arena_core.sizes import MIB

# In the order of core/native/hooks/torch_cuda_figures.h.
_FIELDS = ("current", "peak", "allocated", "freed")
_POOLS = ("all", "small_pool", "large_pool")
_BLOCK_FIGURES = {
    "allocation": 0,
    "active": 0,
    "allocated_bytes": 1,
    "active_bytes": 1,
    "requested_bytes": 2,
}
# PyTorch leaves the inactive_split figures at zero for its own expandable segments too.
_SEGMENT_FIGURES = ("segment", "reserved_bytes", "inactive_split", "inactive_split_bytes")
_COUNTS = (
    "num_alloc_retries",
    "num_ooms",
    "num_oom_rejections",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
)


def pool_for(size: int) -> str:
    return "small_pool" if size <= MIB else "large_pool"


def mappings_of(runtime: LeaseRuntime | None) -> list[address_space.Mapping]:
    return runtime.engine.segments.space.all() if runtime else []


def _zeros() -> dict[str, int]:
    return dict.fromkeys(_FIELDS, 0)


class _Segments:
    """One GPU's segments. Each counts towards the pool of the request that it was leased for."""

    def __init__(self) -> None:
        self.pools: dict[address_space.Mapping, str] = {}
        self.figures = {(name, pool): _zeros() for name in _SEGMENT_FIGURES for pool in _POOLS}
        self.counts = dict.fromkeys(_COUNTS, 0)

    def count(self, mapping: address_space.Mapping, pool: str, sign: int) -> None:
        self.counts["num_device_alloc" if sign > 0 else "num_device_free"] += 1
        for name, amount in (("segment", 1), ("reserved_bytes", mapping.size)):
            for figure in (self.figures[name, "all"], self.figures[name, pool]):
                figure["current"] += sign * amount
                figure["allocated" if sign > 0 else "freed"] += amount
                figure["peak"] = max(figure["peak"], figure["current"])


class Statistics:
    """``record(action, gpu, address, size)`` is told of each segment that comes or goes."""

    def __init__(
        self,
        torch: Any,
        runtimes: Mapping[int, LeaseRuntime],
        record: Callable[[str, int, int, int], None],
    ) -> None:
        self._runtimes = runtimes
        self._record = record
        self._segments: defaultdict[int, _Segments] = defaultdict(_Segments)
        self._lock = threading.RLock()
        # Private functions are replaced, so that public ones already imported by name follow.
        native = torch._C
        native._cuda_memoryStats = native._accelerator_getDeviceStats = self._read
        native._cuda_resetPeakMemoryStats = native._accelerator_resetPeakStats = self._reset_peaks
        native._cuda_resetAccumulatedMemoryStats = self._reset_accumulated
        native._accelerator_resetAccumulatedStats = self._reset_accumulated
        # torch.accelerator goes on asking the allocator that was replaced, which never starts.
        native._accelerator_isAllocatorInitialized = torch.cuda.is_initialized
        native._accelerator_emptyCache = torch.cuda.empty_cache

    def count(self, gpu: int, *names: str) -> None:
        with self._lock:
            for name in names:
                self._segments[gpu].counts[name] += 1

    def update_segments(self, gpu: int, pool: str = "large_pool") -> None:
        with self._lock:
            segments, mapped = self._segments[gpu], set(mappings_of(self._runtimes.get(gpu)))
            gone, new = segments.pools.keys() - mapped, mapped - segments.pools.keys()
            changes = [(each, segments.pools.pop(each), -1) for each in gone]
            changes += [(each, segments.pools.setdefault(each, pool), 1) for each in new]
            for mapping, its_pool, sign in changes:
                segments.count(mapping, its_pool, sign)
                action = "segment_map" if sign > 0 else "segment_unmap"
                self._record(action, gpu, mapping.address, mapping.size)

    def _read(self, gpu: int) -> dict[str, Any]:
        blocks = dict(zip(_POOLS, _native.torch_figures(gpu, False, False), strict=True))
        stats: dict[str, Any] = {
            name: {pool: dict(zip(_FIELDS, blocks[pool][row], strict=True)) for pool in _POOLS}
            for name, row in _BLOCK_FIGURES.items()
        }
        with self._lock:
            self.update_segments(gpu)
            segments = self._segments[gpu]
            for name in _SEGMENT_FIGURES:
                stats[name] = {pool: dict(segments.figures[name, pool]) for pool in _POOLS}
            return {
                **stats,
                **segments.counts,
                "oversize_allocations": _zeros(),
                "oversize_segments": _zeros(),
                "max_split_size": -1,
                "reserved_bytes_by_private_pools": {},
            }

    def _reset_peaks(self, gpu: int) -> None:
        _native.torch_figures(gpu, True, False)
        with self._lock:
            self.update_segments(gpu)
            for figure in self._segments[gpu].figures.values():
                figure["peak"] = figure["current"]
        if runtime := self._runtimes.get(gpu):
            runtime.reset_peaks()

    def _reset_accumulated(self, gpu: int) -> None:
        _native.torch_figures(gpu, False, True)
        with self._lock:
            self.update_segments(gpu)
            self._segments[gpu].counts = dict.fromkeys(_COUNTS, 0)
            for figure in self._segments[gpu].figures.values():
                figure.update(allocated=0, freed=0)
