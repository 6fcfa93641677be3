"""Everything that the broker can say about itself. GetStatus and /metrics both show this."""

from __future__ import annotations

import os
import time

from arena_broker import wire
from arena_broker.buffers import Buffers
from arena_broker.config import VERSION
from arena_broker.meters import LATENCY_BOUNDS
from arena_broker.registry import Registry
from arena_proto import arena_pb2 as pb


class Overview:
    def __init__(self, registry: Registry, buffers: Buffers) -> None:
        self.metrics_address = ""
        self._registry = registry
        self._buffers = buffers

    async def GetStatus(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self.status()

    def status(self) -> pb.GetStatusResponse:
        registry = self._registry
        ledger, meters = registry.ledger, registry.meters
        # This comes first, since reading a client's counters is what adds them to the totals.
        present = [client.status() for client in registry.clients.values()]
        absent = [
            pb.ClientStatus(
                name=account.name,
                state="absent",
                held_bytes=account.leased_bytes,
                attached_bytes=account.attached_bytes,
            )
            for account in registry.survivors.values()
        ]
        return pb.GetStatusResponse(
            version=VERSION,
            pid=os.getpid(),
            state=registry.state,
            uptime_seconds=time.monotonic() - meters.started,
            metrics_address=self.metrics_address,
            device=wire.device_info(registry.terms.device),
            handles=wire.HANDLE_KINDS[registry.handles[0]],
            capacity=ledger.capacity,
            reserved_bytes=ledger.used,
            live_bytes=sum(client.stats.live_bytes for client in present),
            published_bytes=sum(grant.size for grant in ledger.grants.values() if grant.published),
            fragmentation=_fragmentation(present),
            buffers=len(self._buffers),
            max_clients=registry.terms.config.max_clients,
            clients=[*present, *absent],
            totals=pb.Totals(**meters.totals),
            refusals=meters.refusals["quota"] + meters.refusals["capacity"],
            refusals_by_reason=meters.refusals,
            latency_bounds=LATENCY_BOUNDS,
            methods=[
                pb.MethodStats(method=name, counts=m.counts, seconds=m.seconds, errors=m.errors)
                for name, m in meters.methods.items()
                if any(m.counts)
            ],
        )


def _fragmentation(clients: list[pb.ClientStatus]) -> float:
    free = [(c.held_bytes - c.stats.live_bytes, c.fragmentation) for c in clients]
    total = sum(nbytes for nbytes, _ in free)
    return sum(nbytes * share for nbytes, share in free) / total if total else 0.0
