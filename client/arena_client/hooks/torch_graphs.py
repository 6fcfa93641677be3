"""Maps PyTorch's graph pools to an arena's captures.

Several graphs may share a pool. PyTorch begins it once for each, and releases it once for each.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from arena_client.hooks.growth import engine_of, prepare_for_capture
from arena_core.errors import ArenaError
from arena_core.sizes import MIB

if TYPE_CHECKING:
    from arena_client.arena import Arena

PoolKey = tuple[int, ...]  # the GPU, and PyTorch's two numbers

# cuBLAS gets a lasting workspace for each thread and stream, of 32 MiB from Hopper on. A capture
# has a stream of its own, so its forward and backward threads each make one, and cuBLASLt's too.
_WORKSPACE_BYTES = 4 * 32 * MIB


@dataclass
class _Pool:
    arena: Arena
    capture: int
    graphs: int = 0
    captured_on: set[int] = field(default_factory=set)
    used_on: set[int] = field(default_factory=set)


class GraphPools:
    def __init__(self) -> None:
        self._pools: dict[PoolKey, _Pool] = {}
        self._capturing: set[PoolKey] = set()
        self._finished: list[_Pool] = []  # whose graphs are gone, waiting for no capture to be on
        self._lock = threading.RLock()

    def begin(self, arena: Arena, key: PoolKey, stream: int, earlier_peak: int) -> None:
        heap = engine_of(arena).heap
        with self._lock:
            self.release_finished()
            pool = self._pools.setdefault(key, _Pool(arena, heap.new_capture()))
            pool.graphs += 1
            pool.captured_on.add(stream)
            self._capturing.add(key)
        prepare_for_capture(arena, stream, earlier_peak, _WORKSPACE_BYTES)
        heap.expect_capture(pool.capture)

    def end(self, key: PoolKey) -> None:
        with self._lock:
            self._capturing.discard(key)
            if (pool := self._pools.get(key)) and pool.arena._engine.usable:
                engine_of(pool.arena).heap.expect_capture(0)
                pool.arena._warn_of_skipped_fills()
            self.release_finished()

    def release(self, key: PoolKey, current_stream: int) -> None:
        with self._lock:
            if pool := self._pools.get(key):
                pool.graphs -= 1
                pool.used_on.add(current_stream)
                if not pool.graphs:
                    self._finished.append(self._pools.pop(key))
                    self.end(key)  # a capture that failed may never have been ended

    def release_finished(self) -> None:
        with self._lock:
            if not self._capturing:
                pools, self._finished = self._finished, []
                self._finished += [pool for pool in pools if not _release(pool)]


def _release(pool: _Pool) -> bool:
    """Give a pool's memory back to its arena. False if a capture forbids that for now."""
    engine = engine_of(pool.arena)
    heap = engine.heap
    if not heap.usable:
        return True
    try:
        if any(map(heap.capturing, {engine.stream.handle, *pool.captured_on})):
            return False
        # A replay may still be running, on any stream.
        engine.device.synchronize(None, check=False)
        # A graph's outputs outlive it, and are used where it was replayed, with no record_stream.
        for block in heap.live_blocks():
            if block.framework and heap.streams_of(block.id)[0] in pool.captured_on:
                for stream in pool.used_on:
                    heap.record_stream(block.id, stream)
        heap.release_capture(pool.capture)
    except ArenaError:  # another thread has begun a capture, or freed one of those blocks
        return False
    return True
