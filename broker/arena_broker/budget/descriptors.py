"""Shares out the broker's limit on open files.

Segments, arenas and connections draw on one pool, which is measured and not estimated. As it runs
low, new arenas are refused first, so that open ones can still grow. Segments are refused next, and
connections last, so that a refusal can still be explained and ``status`` still answers.
"""

from __future__ import annotations

import os
import resource
from collections.abc import Callable
from dataclasses import dataclass

from arena_broker.errors import LimitError

_KEPT_FROM_CONNECTIONS = 8  # for journals, and for descriptors on their way to a client
_KEPT_FROM_SEGMENTS = 24
_PER_ARENA = 6  # two sockets, a pidfd, the notice socket, a counters page and an event


def _count_open() -> int:
    # The folder's size is the count from Linux 6.2, and 0 before that.
    return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))


@dataclass(frozen=True)
class Descriptors:
    limit: int
    count_open: Callable[[], int] = _count_open

    @classmethod
    def of_this_process(cls) -> Descriptors:
        """Take all the descriptors that the system allows."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return cls(most)

    @property
    def segments_left(self) -> int:
        return max(self._unused() - _KEPT_FROM_SEGMENTS, 0)

    def require(self, count: int, purpose: str) -> None:
        """Raise unless an open arena may have this many more."""
        if self.segments_left < count:
            raise self.refusal(purpose)

    def require_for_arena(self) -> None:
        self.require(_PER_ARENA + self.limit // 16, "another arena")

    def has_room_for_link(self, unclaimed: int) -> bool:
        """Each link that has no arena yet is about to bring a gRPC connection."""
        return self._unused() - unclaimed > _KEPT_FROM_CONNECTIONS

    def refusal(self, purpose: str) -> LimitError:
        return LimitError(
            f"the broker has no descriptor to spare for {purpose}; raise its limit of "
            f"{self.limit} open files (ulimit -Hn)"
        )

    def _unused(self) -> int:
        try:
            return self.limit - self.count_open()
        except OSError:  # listing the folder takes a descriptor too
            return 0
