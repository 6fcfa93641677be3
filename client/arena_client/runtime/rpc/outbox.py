"""Frees, keeps and view changes that an rpc client sends with its next call."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from arena_client.runtime.block_records import Entry
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_BATCH = limits.BATCH // 2  # so that all the lists and a write's chunk fit in one message


class Release(NamedTuple):
    block: int
    dropped: bool
    site: int
    streams: tuple[int, ...]


class Outbox:
    """Any thread or finalizer may add to the queues. ``take`` needs the heap's call lock."""

    def __init__(self, entries: dict[int, Entry]) -> None:
        self.releases: deque[Release] = deque()
        self.keeps: deque[tuple[int, int]] = deque()
        self.views_changed: set[int] = set()
        self.waiting: dict[int, Entry] = {}  # dead here, and still live to the broker
        self._entries = entries
        self._reported_viewed: set[int] = set()

    @property
    def surplus_batches(self) -> int:
        return max(len(self.releases), len(self.keeps), len(self.views_changed)) // _BATCH

    def _viewed(self, block: int) -> bool:
        entry = self._entries.get(block)
        return bool(entry and entry.views)

    def take(self, into: pb.Deferred, done: Callable[[tuple[int, ...]], bool]) -> None:
        """Move up to one batch into a request. A release waits until its streams are ``done``."""
        for _ in range(min(len(self.views_changed), _BATCH)):
            block = self.views_changed.pop()
            if self._viewed(block):
                self._reported_viewed.add(block)
                into.viewed.append(block)
            elif block in self._reported_viewed:
                self._reported_viewed.remove(block)
                into.unviewed.append(block)
        for _ in range(min(len(self.keeps), _BATCH)):
            scope, block = self.keeps.popleft()
            into.keeps.add(scope_id=scope, block_id=block)
        known_done = functools.cache(done) if self.releases else done
        for _ in range(min(len(self.releases), _BATCH)):
            block, dropped, site, streams = release = self.releases.popleft()
            if known_done(streams):
                self.waiting.pop(block, None)
                into.releases.add(block_id=block, dropped=dropped, site=site)
            else:
                self.releases.append(release)

    @contextlib.contextmanager
    def sending(self, release: Release, into: pb.Deferred) -> Iterator[None]:
        """Copy one release into a request. It leaves the queue unless the block raises."""
        block, dropped, site, _ = release
        if self._entries[block].views:
            self._reported_viewed.add(block)
            into.viewed.append(block)
        # The quarantine lets a viewed block leave last, so it must know which views have gone.
        changed = itertools.islice(self._reported_viewed & self.views_changed, _BATCH)
        into.unviewed.extend(each for each in changed if not self._viewed(each))
        into.releases.add(block_id=block, dropped=dropped, site=site)
        yield
        self._reported_viewed.difference_update(into.unviewed)
        self.waiting.pop(block, None)
        # Any queued after it stay in order, and one that another call has taken is not here.
        later: list[Release] = []
        while self.releases and (newest := self.releases.pop()) is not release:
            later.append(newest)
        self.releases += reversed(later)
