"""Clients' claims, the copies that they keep while paused, and requests that they pause."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from arena_broker.budget import refusals
from arena_broker.budget.ledger import Ledger
from arena_broker.budget.schedule import Kind, Request
from arena_broker.clients.client import Client
from arena_broker.errors import ForbiddenError, NotFoundError
from arena_core.engine import TOP_HOLDERS
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.parsing import parse_seconds
from arena_core.sizes import format_size, parse_size, round_up
from arena_proto import arena_pb2 as pb
from arena_proto.link_pb2 import Notice

_LONGEST_SWITCH_SECONDS = 30.0  # a client that reports more was probably stopped meanwhile
_NAMES_SHOWN = 10


@dataclass(eq=False)
class Claims:
    ledger: Ledger
    clients: Collection[Client]
    spill_capacity: int | None

    @property
    def spilled_bytes(self) -> int:
        return sum(client.spilled_bytes for client in self.clients)

    def claim(self, client: Client, room: pb.Room, wait: bool) -> pb.ClaimResponse:
        """Put a claim in the queue unless it is there, and return its answer so far."""
        ledger, account = self.ledger, client.account
        kind, size = _kind_of(room), round_up(parse_size(room.nbytes), ledger.device.granularity)
        if size > account.quota:
            error = refusals.over_quota(account, size - account.leased_bytes)
            raise ledger.note_refusal(account, error)
        account.job.switch_seconds = min(
            parse_seconds(room.switch_seconds), _LONGEST_SWITCH_SECONDS
        )
        request = client.claim
        if not request or (request.kind, request.size) != (kind, size):
            self._leave_queue(client)
            request = client.claim = Request(account.job, kind, size)
            ledger.waiters.join(request, partial(account.notify, Notice(claim_answered=True)))
        if wait and request in ledger.schedule.queue:
            reason = refusals.over_capacity(ledger.schedule, ledger.accounts, request)
            return pb.ClaimResponse(waiting_for=str(reason))
        try:
            if not request.granted:
                raise ledger.refuse(account, request)
        finally:
            self._leave_queue(client)
        return pb.ClaimResponse(granted=True, turn_id=account.job.turn)

    def release(self, client: Client) -> None:
        self._leave_queue(client)
        self.ledger.schedule.release(client.account.job)
        self.ledger.waiters.settle()

    def _leave_queue(self, client: Client) -> None:
        request, client.claim = client.claim, None
        if request:
            self.ledger.waiters.leave(request)

    def forget(self, client: Client) -> None:
        """End all that a closing client has claimed, spilled or is waiting for."""
        client.spilled_bytes, job = 0, client.account.job
        self.ledger.waiters.leave(*(r for r in self.ledger.schedule.queue if r.job is job))
        self.release(client)

    def restore(self, client: Client, resume: pb.OpenArenaRequest.Resume) -> None:
        """Take over what an earlier broker knew, even past this one's spill capacity."""
        client.spilled_bytes = min(resume.spilled_bytes, client.account.quota)
        client.asked_to_pause, client.paused = resume.asked_to_pause, resume.paused
        if resume.HasField("room"):
            size = min(resume.room.nbytes, client.account.quota)
            self.ledger.schedule.restore(client.account.job, _kind_of(resume.room), size)

    def report_spill(self, client: Client, nbytes: int, paused: bool) -> None:
        others, most = self.spilled_bytes - client.spilled_bytes, self.spill_capacity
        if most is not None and nbytes > client.spilled_bytes and others + nbytes > most:
            raise OutOfMemoryError(
                f"a copy of {format_size(nbytes)} does not fit in the broker's --spill-capacity "
                f"of {format_size(most)}, of which other paused jobs use {format_size(others)}",
                requested=nbytes,
                used=others,
                limit=most,
                holders=[(c.account.name, c.spilled_bytes) for c in self._largest_spills()],
            )
        client.spilled_bytes, client.paused = min(nbytes, client.account.quota), paused

    def _largest_spills(self) -> list[Client]:
        spilling = (client for client in self.clients if client.spilled_bytes)
        return sorted(spilling, key=lambda client: -client.spilled_bytes)[:TOP_HOLDERS]

    def ask_to_pause(self, uid: int, name: str, pause: bool) -> list[int]:
        """Pass a user's request on to each of their arenas of that name, and return the ids."""
        present = [client for client in self.clients if not client.account.closed]
        if not (named := [client for client in present if client.name == name]):
            names = ", ".join(sorted({repr(client.name) for client in present})[:_NAMES_SHOWN])
            raise NotFoundError(f"no job is named {name!r}; the broker has {names or 'none'}")
        if not (leased := [client for client in named if client.mode == pb.MODE_LEASE]):
            raise ArenaError(f"{name!r} is in rpc mode, and only an arena in lease mode can pause")
        if not (own := [client for client in leased if uid in (0, client.require_link().uid)]):
            raise ForbiddenError(f"{name!r} belongs to another user")
        for client in own:
            if client.asked_to_pause != pause:
                event = "pause" if pause else "resume"
                client.log(f"asked_to_{event}", f"was asked to {event}")
            client.asked_to_pause = pause
            client.account.notify(Notice(pause=pause))
        return [client.id for client in own]


def _kind_of(room: pb.Room) -> Kind:
    if not room.turn:
        return Kind.CLAIM
    return Kind.LEARN if room.learning else Kind.TURN
