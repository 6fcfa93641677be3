"""Counts another allocator's memory in the broker's budget, and in the arena's quota."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from arena_client.transport.session import Session
from arena_core.errors import ArenaError
from arena_proto import arena_pb2 as pb


class Charges:
    """Holds leases that have no memory, for as many bytes as the allocator has taken."""

    def __init__(self, session: Session, taken: Callable[[], int]) -> None:
        self._session = session
        self._taken = taken
        self._leases: dict[int, int] = {}  # sizes, by segment
        self._growing = threading.RLock()
        # Never held while waiting for room, since the job that has the room may be waiting too.
        self._changing = threading.RLock()

    def _excess(self) -> int:
        with self._changing:
            return sum(self._leases.copy().values()) - self._taken()

    def cover(self, more: int = 0) -> None:
        """Lease what the allocator has taken, and ``more``. Others are asked for idle memory.

        Raises:
            OutOfMemoryError: The quota or the budget has no room for that.
        """
        with self._growing:
            while (missing := more - self._excess()) > 0:
                self._lease(missing, wait=True)
                more = 0  # the listener may return what is not taken yet

    def _lease(self, nbytes: int, *, wait: bool) -> None:
        # A broker that does not know `counted` refuses `private`, and so makes no real segment.
        request = pb.LeaseSegmentRequest(least=nbytes, private=True, counted=True, wait=wait)
        try:
            with self._session.acquire(request, pb.LeaseSegmentResponse) as acquired:
                self._leases[acquired.segment.id] = acquired.segment.size
        except ValueError as error:
            raise ArenaError(f"the broker is too old to count this memory ({error})") from error

    def release_excess(self) -> None:
        """Return the leases that the allocator no longer needs."""
        with self._changing:
            excess, spare = self._excess(), []
            if excess <= 0:
                return
            for segment, size in sorted(self._leases.copy().items(), key=lambda each: -each[1]):
                if size <= excess:
                    excess -= self._leases.pop(segment)
                    spare.append(segment)
            # A lease cannot shrink. Its smaller successor comes first, so no byte goes uncounted.
            if excess and self._leases and self._session.life.connected:
                segment, size = min(self._leases.copy().items(), key=lambda each: each[1])
                with contextlib.suppress(ArenaError):
                    self._lease(size - excess, wait=False)
                    del self._leases[segment]
                    spare.append(segment)
            self._session.give_back(spare)

    def release_all(self) -> None:
        with self._changing:
            leases, self._leases = self._leases, {}
            self._session.give_back(list(leases))
