"""The ledger's entries: segments, and those who hold them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from arena_broker.budget.journal import Journal, Record
from arena_broker.budget.schedule import Job
from arena_core.devices.base import Segment
from arena_proto.link_pb2 import Notice


@dataclass(eq=False)
class Grant:
    """A segment that counts against the capacity until its last hold is released."""

    id: int
    size: int
    segment: Segment | None  # None if an earlier broker made it
    leased: bool  # it counts against its holder's quota; a named buffer or a draft of one does not
    holds: int = 0  # in all accounts
    published: bool = False


@dataclass(eq=False)
class Account:
    """A holder of segments: a client, a survivor of an earlier broker, or a named buffer."""

    name: str
    quota: int
    journal: Journal | None = None
    ask_to_trim: Callable[[int], None] | None = None
    notify: Callable[[Notice], None] = lambda _: None
    job: Job = field(default_factory=Job)
    holds: Counter[Grant] = field(default_factory=Counter)
    pending_bytes: int = 0  # of leases that are being waited for or made
    in_flight: int = 0  # segments that are being waited for or made
    quiet_until: float = 0.0  # refusals are not logged before this time
    closed: bool = False

    @property
    def leased(self) -> list[Grant]:
        return [grant for grant in self.holds if grant.leased]

    @property
    def leased_bytes(self) -> int:
        return self.pending_bytes + sum(grant.size for grant in self.leased)

    @property
    def attached_bytes(self) -> int:
        return sum(grant.size for grant in self.holds if not grant.leased)

    def all_except(self, keep: Iterable[int]) -> Iterable[int]:
        """Return the id of each segment held, once for each hold that ``keep`` does not list."""
        return (Counter(grant.id for grant in self.holds.elements()) - Counter(keep)).elements()

    def save(self) -> None:
        if self.journal:
            record = Record(self.name, [], [])
            for grant in self.holds.elements():
                if not (grant.segment and grant.segment.ipc_handle):  # those end with the broker
                    entries = record.leased if grant.leased else record.attached
                    entries.append((grant.id, grant.size))
            self.journal.write(record)
