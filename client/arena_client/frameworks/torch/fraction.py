"""Enforces ``torch.cuda.set_per_process_memory_fraction``.

As in PyTorch, the fraction limits reserved memory, so it is checked only when an arena grows.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any

from arena_core.engine import Engine
from arena_core.errors import OutOfMemoryError
from arena_core.sizes import format_size, round_up


class Fractions:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._fractions: dict[int, float] = {}
        torch._C._cuda_setMemoryFraction = self._set
        torch._C._cuda_getMemoryFraction = self._get

    def _set(self, fraction: float, gpu: int) -> None:
        if not 0 <= gpu < self._torch.cuda.device_count():
            raise RuntimeError(f"cannot set the memory fraction of cuda:{gpu}: no such GPU")
        self._fractions[gpu] = fraction

    def _get(self, gpu: int) -> float:
        if gpu in self._fractions:
            return self._fractions[gpu]
        settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
        found = re.search(r"per_process_memory_fraction\s*:([^,]+)", settings or "")
        return float(found[1]) if found else 1.0

    def limit(self, gpu: int, total: int) -> int:
        return int(self._get(gpu) * total)

    def grow_within(self, gpu: int, engine: Engine, size: int, grow: Callable[[], None]) -> None:
        """Call ``grow``, which makes room for a block, unless the fraction forbids that."""
        if self._get(gpu) >= 1:
            grow()
            return
        limit, counters = self.limit(gpu, engine.device.memory()[1]), engine.heap.reports.counters
        if counters()["reserved_bytes"] + round_up(size, engine.device.granularity) > limit:
            engine.trim(spare_reserved=True)
        before = counters()
        # A new segment may extend a free block, so the exact growth is known only afterwards.
        if before["reserved_bytes"] - before["largest_free_bytes"] + size <= limit:
            grow()
            if counters()["reserved_bytes"] <= max(limit, before["reserved_bytes"]):
                return
            engine.trim(spare_reserved=True)
        raise OutOfMemoryError(
            f"cannot allocate {format_size(size)}: the memory fraction of {self._get(gpu):g} "
            f"allows {format_size(limit)} on cuda:{gpu}, and {format_size(before['live_bytes'])} "
            f"is live in {format_size(before['reserved_bytes'])} reserved"
        )
