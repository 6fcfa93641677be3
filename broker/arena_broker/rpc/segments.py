"""Segments for an engine that runs in the broker."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from arena_broker import messages
from arena_broker.budget.accounts import Account
from arena_broker.budget.ledger import Ledger
from arena_core.address_space import AddressSpace
from arena_core.devices.base import Segment
from arena_core.growth import Scarcity
from arena_proto import arena_pb2 as pb

T = TypeVar("T")


@dataclass(eq=False)
class LedgerSource:
    """Leases straight from the ledger. The engine calls it from a worker thread.

    A segment whose handle the client has been given is *exposed*. When the engine is done with
    one, it stays charged until the client says that it has unmapped it too.
    """

    ledger: Ledger
    account: Account
    handles: str
    linked: bool
    scarcity: Scarcity

    def __post_init__(self) -> None:
        self.limit, self.merges = self.account.quota, self.handles == "fd"
        self.exposed: set[int] = set()
        self.in_use: dict[int, Segment] = {}
        self._loop = asyncio.get_running_loop()
        self._removed: list[int] = []
        self._added: list[int] = []

    @contextlib.contextmanager
    def lease(self, least: int, wanted: int, *, private: bool, wait: bool) -> Iterator[Segment]:
        grant = self._on_loop(
            self.ledger.grant(self.account, least, wanted, self.handles, wait=wait)
        )
        assert grant.segment
        self.in_use[grant.id] = grant.segment
        if self.merges:
            self.scarcity.segments_left = self.ledger.descriptors.segments_left
        try:
            yield grant.segment
        except BaseException:
            self.give_back([grant.id])
            raise
        if self.linked:
            self._added.append(grant.id)

    def give_back(self, segment_ids: Sequence[int]) -> None:
        self._removed += (each for each in segment_ids if each in self.exposed)
        unexposed = [each for each in segment_ids if each not in self.exposed]

        async def settle() -> None:
            for segment_id in segment_ids:
                del self.in_use[segment_id]
                self.exposed.discard(segment_id)
            await self.ledger.release(self.account, unexposed)

        self._on_loop(settle())

    def maybe_mapped(self) -> list[int]:
        """Return the segments that the client may still have mapped."""
        held = (grant.id for grant in self.account.leased)
        return [each for each in held if each in self.exposed or each not in self.in_use]

    @property
    def has_changes(self) -> bool:
        return bool(self._added or self._removed)

    def take_changes(self, space: AddressSpace) -> pb.Layout:
        layout = pb.Layout(removed=self._removed)
        for mapping in filter(None, map(space.mappings.get, self._added)):
            segment = messages.segment(self.in_use[mapping.segment_id])
            segment.address = mapping.address
            segment.region_address, segment.region_size = mapping.region.base, mapping.region.size
            layout.added.append(segment)
            self.exposed.add(segment.id)
        self._removed, self._added = [], []
        return layout

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
