"""The broker's status, which GetStatus returns and /metrics shows."""

from __future__ import annotations

import os
import time

from arena_broker import messages
from arena_broker.budget.schedule import Schedule
from arena_broker.clients.client import Client
from arena_broker.clients.registry import Registry
from arena_broker.config import VERSION
from arena_broker.telemetry.counters import LATENCY_BOUNDS
from arena_proto import arena_pb2 as pb


def broker_status(registry: Registry, buffers: int, metrics_address: str) -> pb.GetStatusResponse:
    ledger, counters = registry.ledger, registry.ledger.counters
    # This comes first, since reading a client's counters is what adds them to the totals.
    present = [_with_turn(client, ledger.schedule) for client in registry.clients.values()]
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
        uptime_seconds=time.monotonic() - counters.started,
        metrics_address=metrics_address,
        device=messages.device_info(ledger.device),
        handles=messages.HANDLE_KINDS[registry.handles[0]],
        capacity=ledger.capacity,
        reserved_bytes=ledger.used,
        claimed_bytes=ledger.capacity - ledger.used - ledger.schedule.free,
        spilled_bytes=registry.claims.spilled_bytes,
        spill_capacity=registry.config.spill_capacity,
        live_bytes=sum(client.stats.live_bytes for client in present),
        published_bytes=sum(grant.size for grant in ledger.grants.values() if grant.published),
        fragmentation=_fragmentation(present),
        buffers=buffers,
        max_clients=registry.config.max_clients,
        clients=[*present, *absent],
        totals=pb.Totals(
            **counters.totals, turns=ledger.schedule.turns, waited_seconds=counters.waited_seconds
        ),
        refusals=counters.refusals["quota"] + counters.refusals["capacity"],
        refusals_by_reason=counters.refusals,
        latency_bounds=LATENCY_BOUNDS,
        methods=[method for method in counters.methods.values() if any(method.counts)],
    )


def _with_turn(client: Client, schedule: Schedule) -> pb.ClientStatus:
    status, job, now = client.status(), client.account.job, schedule.clock()
    if client.claim in schedule.queue:
        assert client.claim
        status.turn, status.turn_seconds = "waiting", now - client.claim.since
        status.awaited_bytes = schedule.need(client.claim)
    elif job.turn:
        status.turn = "learning" if job.learning else "holding"
        status.turn_seconds = now - job.turn_began
    return status


def _fragmentation(clients: list[pb.ClientStatus]) -> float:
    free = [(c.held_bytes - c.stats.live_bytes, c.fragmentation) for c in clients]
    total = sum(nbytes for nbytes, _ in free)
    return sum(nbytes * share for nbytes, share in free) / total if total else 0.0
