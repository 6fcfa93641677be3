"""The ledger's entries: segments, and those who hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from arena_broker.budget.journal import Journal, Record
from arena_core.devices.base import Segment


@dataclass(eq=False)
class Grant:
    """A segment that counts against the capacity until its last hold is released."""

    id: int
    size: int
    segment: Segment | None  # None if an earlier broker made it
    holds: int = 0
    published: bool = False


@dataclass(eq=False)
class Account:
    """A holder of segments: a client, a survivor of an earlier broker, or a named buffer."""

    name: str
    quota: int
    journal: Journal | None = None
    ask_to_trim: Callable[[int], None] | None = None
    leased: dict[int, Grant] = field(default_factory=dict)  # these count against the quota
    attached: Counter[Grant] = field(default_factory=Counter)  # named buffers and their drafts
    leased_bytes: int = 0  # including segments that are being made
    in_flight: int = 0  # segments that are being waited for or made
    quiet_until: float = 0.0  # refusals are not logged before this time
    closed: bool = False

    @property
    def attached_bytes(self) -> int:
        return sum(grant.size for grant in self.attached)

    @property
    def grants(self) -> list[Grant]:
        return [*self.leased.values(), *self.attached.elements()]

    def all_except(self, keep: Iterable[int]) -> Iterable[int]:
        """Return the id of each segment held, once for each hold that ``keep`` does not list."""
        return (Counter(grant.id for grant in self.grants) - Counter(keep)).elements()

    def save(self) -> None:
        def listed(grants: Iterable[Grant]) -> list[tuple[int, int]]:
            # Memory behind an IPC handle is freed when the broker ends, so it is not recorded.
            return [(g.id, g.size) for g in grants if not (g.segment and g.segment.ipc_handle)]

        if self.journal:
            attached = listed(self.attached.elements())
            self.journal.write(Record(self.name, listed(self.leased.values()), attached))
