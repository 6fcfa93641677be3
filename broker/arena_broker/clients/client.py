"""One open arena, as the broker knows it."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from arena_broker import logs, messages
from arena_broker.budget.accounts import Account
from arena_broker.budget.ledger import Ledger
from arena_broker.budget.schedule import Request
from arena_broker.clients.link import Link
from arena_broker.rpc.arena import RpcArena
from arena_broker.telemetry.counters import ArenaTally
from arena_core._native import COUNTERS
from arena_core.devices.host import pages
from arena_core.errors import ArenaError
from arena_core.policy import Policy
from arena_proto import arena_pb2 as pb
from arena_proto import link_pb2

_PAGE = struct.Struct(f"={len(COUNTERS)}Q")
_PAGE_BYTES = 4096


@dataclass(eq=False)
class Client:
    id: int
    token: str = field(repr=False)
    name: str
    mode: pb.Mode.ValueType
    account: Account
    policy: Policy
    handles: str
    link: Link | None
    tally: ArenaTally
    last_call: float
    rpc_arena: RpcArena | None = None
    rpcs: int = 0
    open_watch: Callable[[link_pb2.Watch], socket.socket] | None = None
    claim: Request | None = None  # from joining the queue until the client has heard the answer
    spilled_bytes: int = 0
    asked_to_pause: bool = False
    paused: bool = False
    _page: int | None = None  # the memory file in which a leased arena keeps its counters

    def require_link(self) -> Link:
        if self.link:
            return self.link
        raise ArenaError("named buffers need an arena opened with a ticket from the link socket")

    def answer_fetch(
        self, ledger: Ledger, request: link_pb2.Fetch, send: Callable[[Sequence[int]], None]
    ) -> None:
        if request.HasField("watch") and self.open_watch:
            ledger.descriptors.require(1, "another wait for a version")
            with self.open_watch(request.watch) as watch:
                send([watch.fileno()])
            return
        if not request.files:
            segment = ledger.held_by(self.account, request.segment_id).segment
            if not segment or segment.fd is None:
                raise ArenaError(f"segment {request.segment_id} has no descriptor")
            send([segment.fd])
            return
        assert self.link and self.account.journal
        with self.link.open_notices() as notices, self.account.journal.lock() as lock:
            self._page = pages.create("arena-counters", _PAGE_BYTES)
            send([notices.fileno(), lock.fileno(), self._page])

    def stats(self) -> pb.Stats:
        """Return the arena's figures. A leased arena reports its own, so they are capped."""
        figures = dict.fromkeys(COUNTERS, 0)
        if self.rpc_arena:
            figures = self.rpc_arena.counters()
        elif self._page is not None:
            # The page is read and not mapped, so that the client cannot cause a fault here.
            values = _PAGE.unpack(os.pread(self._page, _PAGE.size, 0))
            figures = dict(zip(COUNTERS, values, strict=True))
        self.tally.update(figures)
        held = self.account.leased_bytes
        figures |= {"reserved_bytes": held, "segments": len(self.account.leased)}
        for name in ("live", "largest_free", "pinned", "survivor", "quarantined"):
            figures[f"{name}_bytes"] = min(figures[f"{name}_bytes"], held)
        capturing = bool(figures.pop("capturing"))
        return pb.Stats(**figures, capturing=capturing, rpcs=self.rpcs)

    def live_bytes(self) -> int:
        return self.stats().live_bytes

    def status(self) -> pb.ClientStatus:
        stats = self.stats()
        free = 0 if self.account.closed else stats.reserved_bytes - stats.live_bytes
        return pb.ClientStatus(
            id=self.id,
            name=self.name,
            mode=self.mode,
            state="closed" if self.account.closed else "open",
            pid=self.link.pid if self.link else 0,
            uid=self.link.uid if self.link else None,
            quota=self.account.quota,
            held_bytes=self.account.leased_bytes,
            attached_bytes=self.account.attached_bytes,
            poison=messages.POISONS[self.policy.word],
            debug=self.policy.debug,
            stats=stats,
            fragmentation=max(1 - stats.largest_free_bytes / free, 0) if free else 0,
            claimed_bytes=self.account.job.claimed,
            spilled_bytes=self.spilled_bytes,
            asked_to_pause=self.asked_to_pause,
            paused=self.paused,
        )

    def log(self, event: str, text: str, log: Any = logs.info, **fields: object) -> None:
        """Log the client's name followed by ``text``, with the fields that identify it."""
        fields |= {"pid": self.link.pid, "uid": self.link.uid} if self.link else {}
        log(event, f"{self.account.name} {text}", client=self.account.name, id=self.id, **fields)

    def close_page(self) -> None:
        self.stats()  # adds the final counts to the totals
        if self._page is not None:
            os.close(self._page)
            self._page = None
