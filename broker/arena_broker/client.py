"""One open arena, as the broker knows it."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from arena_broker import wire
from arena_broker.hosted import HostedArena
from arena_broker.ledger import Account, Ledger
from arena_broker.link import Link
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
    token: str
    name: str
    account: Account
    policy: Policy
    handles: str
    link: Link | None
    hosted: HostedArena | None = None  # in rpc mode
    closed: bool = False  # it may still hold segments that it maps
    rpcs: int = 0
    last_call: float = field(default_factory=time.monotonic)
    _page: int | None = None

    def answer(
        self, ledger: Ledger, request: link_pb2.Fetch, send: Callable[[Sequence[int]], None]
    ) -> None:
        if not request.files:
            segment = ledger.held_by(self.account, request.segment_id).segment
            if not segment or segment.fd is None:
                raise ArenaError(f"segment {request.segment_id} has no descriptor")
            send([segment.fd])
            return
        assert self.link and self.account.file
        with self.link.open_notices() as notices, open(self.account.file.lock(), "rb") as lock:
            self._page = pages.create("arena-counters", _PAGE_BYTES)
            send([notices.fileno(), lock.fileno(), self._page])

    def stats(self) -> pb.Stats:
        """Return the arena's figures. A leased arena's are its own word, kept within reason."""
        figures = dict.fromkeys(COUNTERS, 0)
        if self.hosted:
            figures = self.hosted.heap.counters()
        elif self._page is not None:
            # Read, not mapped: nothing that the client does to the page can fault here.
            figures = dict(zip(COUNTERS, _PAGE.unpack(os.pread(self._page, _PAGE.size, 0))))  # noqa: B905
        held = self.account.leased_bytes
        figures |= {"reserved_bytes": held, "segments": len(self.account.leased)}
        for name in ("live", "largest_free", "pinned", "survivor", "quarantined"):
            figures[f"{name}_bytes"] = min(figures[f"{name}_bytes"], held)
        capturing = bool(figures.pop("capturing"))
        return pb.Stats(**figures, capturing=capturing, rpcs=self.rpcs)

    def status(self) -> pb.ClientStatus:
        return pb.ClientStatus(
            name=self.name,
            mode=pb.MODE_RPC if self.hosted else pb.MODE_LEASE,
            state="closed" if self.closed else "open",
            pid=self.link.pid if self.link else 0,
            uid=self.link.uid if self.link else None,
            quota=self.account.quota,
            held_bytes=self.account.leased_bytes,
            attached_bytes=self.account.attached_bytes,
            poison=wire.poison(self.policy),
            debug=self.policy.debug,
            stats=self.stats(),
        )

    def close_page(self) -> None:
        if self._page is not None:
            os.close(self._page)
            self._page = None
