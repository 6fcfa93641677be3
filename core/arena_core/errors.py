"""The exceptions that an arena raises. A bad argument is a plain ValueError or TypeError."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arena_core.findings import Finding


class ArenaError(Exception):
    """The base of every error that is the arena's own."""


class _BugError(ArenaError):
    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = tuple(findings)


class UseAfterFreeError(_BugError):
    """A storage was used after its block was reclaimed. ``findings`` has one entry for each."""


class CorruptionError(_BugError):
    """Debug mode found writes to reclaimed memory or past a block's ends, in ``findings``."""


class OutOfMemoryError(ArenaError, MemoryError):
    """A request did not fit.

    Attributes:
        requested: The bytes asked for.
        used: The bytes already taken out of ``limit``.
        limit: The quota or the capacity, whichever refused.
        over_quota: Whether that was the client's own quota.
        largest_free: The arena's largest free block.
        holders: Who holds the most, as (name, bytes), largest first.
    """

    def __init__(
        self,
        message: str,
        *,
        requested: int = 0,
        used: int = 0,
        limit: int = 0,
        over_quota: bool = False,
        largest_free: int = 0,
        holders: Iterable[tuple[str, int]] = (),
    ) -> None:
        super().__init__(message)
        self.requested = requested
        self.used = used
        self.limit = limit
        self.over_quota = over_quota
        self.largest_free = largest_free
        self.holders = tuple(holders)


class CaptureError(ArenaError):
    """The operation is not possible during a graph capture, or no such capture exists."""


class PausedError(ArenaError):
    """The operation needs the arena's memory, and the arena is paused."""

    def __init__(self, message: str = "the arena is paused; call resume() first") -> None:
        super().__init__(message)


class ScopeError(ArenaError):
    """Scopes were closed out of order, or the operation is not possible inside one."""


class VersionError(ArenaError):
    """A named buffer is not at the version expected, or its new version has another layout."""


class BrokerUnavailableError(ArenaError):
    """No broker answered in time, or the broker that held this memory has gone."""


class DeviceError(ArenaError):
    """The device cannot be used, or failed. A ``sticky`` failure lasts until the process ends."""

    def __init__(self, message: str, *, sticky: bool = False) -> None:
        super().__init__(message)
        self.sticky = sticky
