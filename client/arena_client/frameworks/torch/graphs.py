"""Maps PyTorch's graph pools to an arena's captures.

Several graphs may share a pool. PyTorch begins it once for each, and releases it once for each.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from arena_client.frameworks.captures import after_capture, before_capture
from arena_client.runtime.lease import LeaseRuntime
from arena_core.errors import ArenaError

PoolId = tuple[int, int]


@dataclass
class _Pool:
    runtime: LeaseRuntime
    capture: int
    graphs: int = 0
    captured_on: set[int] = field(default_factory=set)
    used_on: set[int] = field(default_factory=set)


class GraphPools:
    def __init__(self, torch: Any, find: Callable[[int], LeaseRuntime]) -> None:
        self._torch = torch
        self._find = find
        self._pools: dict[tuple[int, PoolId], _Pool] = {}
        self._capturing: dict[tuple[int, PoolId], int] = {}  # the stream that each began on
        self._finished: list[_Pool] = []  # pools with no graph left, released between captures
        self._lock = threading.RLock()  # never held while an arena waits: a finalizer needs it

    def begin(self, gpu: int, pool_id: PoolId) -> None:
        key, runtime = (gpu, pool_id), self._find(gpu)
        stream = runtime.device.handle_of(self._torch.cuda.current_stream(gpu))
        self.release_finished()
        with self._lock:
            pool = self._pools.setdefault(key, _Pool(runtime, runtime.heap.captures.create()))
            pool.graphs += 1
            pool.captured_on.add(stream)
            if key in self._capturing:  # on another thread
                return
            self._capturing[key] = stream
        before_capture(runtime, stream, pool.capture)

    def end(self, gpu: int, pool_id: PoolId) -> None:
        key = gpu, pool_id
        with self._lock:
            stream, pool = self._capturing.pop(key, None), self._pools.get(key)
        if pool and stream is not None:
            after_capture(pool.runtime, stream)
        self.release_finished()

    def release(self, gpu: int, pool_id: PoolId) -> None:
        key, current = (gpu, pool_id), self._torch.cuda.current_stream(gpu)
        with self._lock:
            if not (pool := self._pools.get(key)):
                return
            pool.graphs -= 1
            stream = pool.runtime.device.handle_of(current)
            pool.used_on.add(pool.runtime.access.streams.lasting(stream))
            if pool.graphs:
                return
            self._finished.append(self._pools.pop(key))
            unended = self._capturing.pop(key, None)  # a capture that failed
        if unended is not None:
            after_capture(pool.runtime, unended)
        self.release_finished()

    def release_finished(self) -> None:
        with self._lock:
            if self._capturing:
                return
            pools, self._finished = self._finished, []
        refused = [pool for pool in pools if not _release(pool)]
        with self._lock:
            self._finished += refused


def _release(pool: _Pool) -> bool:
    """Give a pool's memory back to its arena. False if a capture forbids that for now."""
    engine = pool.runtime.engine
    heap = engine.heap
    if not heap.usable:
        return True
    try:
        # A replay may still be running, on any stream.
        if any(map(heap.capturing, pool.captured_on)) or not engine.segments.wait_for_device():
            return False
        # A graph's outputs outlive it, and are used where it was replayed, with no record_stream.
        for block in heap.reports.live_blocks():
            if block.framework and heap.streams_of(block.id)[0] in pool.captured_on:
                for stream in pool.used_on:
                    heap.record_stream(block.id, stream)
        heap.captures.release(pool.capture)
    except ArenaError:  # another thread has begun a capture, or freed one of those blocks
        return False
    return True
