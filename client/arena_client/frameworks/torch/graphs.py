"""Maps PyTorch's graph pools to an arena's captures.

Several graphs may share a pool. PyTorch begins it once for each, and releases it once for each.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from arena_client.frameworks.captures import after_capture, before_capture
from arena_client.runtime.lease import LeaseRuntime
from arena_core.errors import ArenaError

PoolKey = tuple[int, ...]  # the GPU, and PyTorch's two numbers


@dataclass
class _Pool:
    runtime: LeaseRuntime
    capture: int
    graphs: int = 0
    captured_on: set[int] = field(default_factory=set)
    used_on: set[int] = field(default_factory=set)


class GraphPools:
    def __init__(self) -> None:
        self._pools: dict[PoolKey, _Pool] = {}
        self._capturing: dict[PoolKey, int] = {}  # the stream that each began on
        self._finished: list[_Pool] = []  # whose graphs are gone, waiting for no capture to be on
        self._lock = threading.RLock()  # never held while an arena waits: a finalizer needs it

    def begin(self, runtime: LeaseRuntime, key: PoolKey, stream: int) -> None:
        self.release_finished()
        with self._lock:
            pool = self._pools.setdefault(key, _Pool(runtime, runtime.heap.captures.create()))
            pool.graphs += 1
            pool.captured_on.add(stream)
            if key in self._capturing:  # on another thread
                return
            self._capturing[key] = stream
        before_capture(runtime, stream, pool.capture)

    def end(self, key: PoolKey) -> None:
        with self._lock:
            stream, pool = self._capturing.pop(key, None), self._pools.get(key)
        if pool and stream is not None:
            after_capture(pool.runtime, stream)
        self.release_finished()

    def release(self, key: PoolKey, current_stream: int) -> None:
        with self._lock:
            if not (pool := self._pools.get(key)):
                return
            pool.graphs -= 1
            pool.used_on.add(pool.runtime.access.streams.lasting(current_stream))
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
