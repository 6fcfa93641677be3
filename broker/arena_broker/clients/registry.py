"""The broker's clients, from opening to the release of their last segment."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import itertools
import secrets
import sys
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from arena_broker import logs
from arena_broker.budget.accounts import Account
from arena_broker.budget.journal import Journal, Record, key_of
from arena_broker.budget.ledger import Ledger
from arena_broker.budget.quotas import choose_policy, choose_quota
from arena_broker.clients.claims import Claims
from arena_broker.clients.client import Client
from arena_broker.clients.link import Links
from arena_broker.config import Config
from arena_broker.errors import LimitError, UnknownArenaError, check_count
from arena_broker.rpc.arena import RpcArena
from arena_broker.rpc.segments import LedgerSource
from arena_broker.tasks import Clock, Tasks, in_thread
from arena_broker.telemetry.counters import ArenaTally
from arena_core.engine import Engine
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_core.growth import Scarcity
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_SWEEP_SECONDS = 0.2
_SWEEPS_PER_COLLECTION = 5


@dataclass(eq=False)
class Registry:
    config: Config
    ledger: Ledger
    links: Links
    journals: Path
    handles: Sequence[str]  # the kinds that work, the preferred first
    clock: Clock = time.monotonic

    def __post_init__(self) -> None:
        self.max_quota = min(self.config.max_quota or self.ledger.capacity, self.ledger.capacity)
        self.tasks = Tasks()
        self.clients: dict[str, Client] = {}  # by token
        self.claims = Claims(self.ledger, self.clients.values(), self.config.spill_capacity)
        self.survivors: dict[str, Account] = {}  # by the key of their journal
        self.draining = False
        self.failure: str | None = None  # the device's sticky error
        self._closed_engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def add_survivors(self, found: Iterable[tuple[Journal, Record]]) -> None:
        for journal, record in found:
            account = self.survivors[journal.key] = self.ledger.open(record.name, 0, journal)
            self.ledger.adopt(account, record)
            message = f"{account.name} survives with {format_size(account.leased_bytes)}"
            logs.info("survivor", message, client=account.name, nbytes=account.leased_bytes)

    @property
    def state(self) -> str:
        return "failed" if self.failure else "draining" if self.draining else "serving"

    def require_device(self) -> None:
        if self.failure:
            raise BrokerUnavailableError(f"the broker's device has failed: {self.failure}")

    def require_serving(self) -> None:
        """Refuse what would be lost when the broker stops. Leases outlive it, and skip this."""
        self.require_device()
        if self.draining:
            raise BrokerUnavailableError("the broker is stopping")

    def find(self, token: str, *, even_closed: bool = False, counted: bool = True) -> Client:
        client = self.clients.get(token)
        if not client or (client.account.closed and not even_closed):
            raise UnknownArenaError(
                "the token is not that of an open arena: it is wrong, or the arena has been "
                "closed, has expired, or was opened on an earlier broker"
            )
        client.rpcs += counted
        client.last_call = self.clock()
        return client

    async def open(self, request: pb.OpenArenaRequest) -> Client:
        self.require_serving()
        if request.mode not in pb.Mode.values():
            raise ValueError(f"unknown mode {request.mode}")
        leases = request.mode == pb.MODE_LEASE
        if leases and not request.ticket:
            raise ValueError("lease mode needs a ticket from the broker's link socket")
        resumed = request.HasField("resume")
        known = resumed and key_of(request.resume.token) in self.survivors
        if len(self.clients) >= self.config.max_clients and not known:
            raise LimitError(f"the broker has its limit of {self.config.max_clients} clients")
        if not resumed:
            self.ledger.descriptors.require_for_arena()
        link = self.links.find(request.ticket) if request.ticket else None
        name = limits.check_name(request.name, "an arena's name") or "unnamed"
        quota = choose_quota(self.config, request, self.ledger.device.granularity, self.max_quota)
        policy = choose_policy(self.config, request, self.ledger.device.queues_work, quota)
        if resumed:
            self._check_resume(request.resume, leases)

        token = request.resume.token or secrets.token_urlsafe(24)
        label = f"{name!r} (pid {link.pid})" if link and link.pid else repr(name)
        account = self.ledger.open(label, quota)
        # Descriptors travel only over a link, so a client with none gets IPC handles if they work.
        handles = "ipc" if not link and "ipc" in self.handles else self.handles[0]
        totals = self.ledger.counters.totals
        totals["arenas_opened"] += 1
        client = self.clients[token] = Client(
            id=totals["arenas_opened"],
            token=token,
            name=name,
            mode=pb.MODE_LEASE if leases else pb.MODE_RPC,
            account=account,
            policy=policy,
            handles=handles,
            link=link,
            tally=ArenaTally(totals, resumed=resumed),
            last_call=self.clock(),
        )
        if link:
            link.claim(partial(client.answer_fetch, self.ledger), partial(self._link_ended, client))
            account.journal = Journal(self.journals, key_of(token))
            account.ask_to_trim, account.notify = link.ask_to_trim, link.notify
        account.job.live_bytes = client.live_bytes
        try:
            if resumed:
                await self._resume(account, request.resume)
                self.claims.restore(client, request.resume)
            if not leases:
                await self._start_engine(client, request)
        except BaseException:
            await self.close(client)
            raise
        event, mode = "resumed" if resumed else "opened", "lease" if leases else "rpc"
        client.log(event, f"{event} an arena in {mode} mode", mode=mode, quota=quota)
        return client

    async def _start_engine(self, client: Client, request: pb.OpenArenaRequest) -> None:
        account = client.account
        scarcity = Scarcity(region_bytes=request.region_bytes or sys.maxsize)
        source = LedgerSource(self.ledger, account, client.handles, bool(client.link), scarcity)
        engine = await in_thread(lambda: Engine(self.ledger.device, source, client.policy))
        paged = (
            request.paged_replies or not client.link
        )  # the first release's client reads no pages
        arena = client.rpc_arena = RpcArena(engine, source, self.tasks, self.clock, paged=paged)
        if client.account.closed:
            raise UnknownArenaError("the link ended while the arena was being opened")
        account.ask_to_trim = account.ask_to_trim or arena.trim_if_idle

    def _check_resume(self, resume: pb.OpenArenaRequest.Resume, leases: bool) -> None:
        if not leases:
            raise ValueError("only a leased arena outlives its broker")
        if not 32 <= len(resume.token) <= limits.NAME_BYTES or resume.token in self.clients:
            raise ValueError("the token is not that of an earlier broker's arena")
        check_count(len(resume.leased) + len(resume.attached), 2 * limits.SEGMENTS, "segments")
        if key_of(resume.token) in self.survivors:
            return
        # There is no journal for this client, perhaps because the directory was wiped. Its claim
        # is accepted if it is no more than the client could be granted anyway.
        leased = sum(segment.size for segment in resume.leased)
        claimed = leased + sum(size for _, size in {(s.id, s.size) for s in resume.attached})
        if leased > self.max_quota or claimed > self.ledger.capacity:
            raise ValueError(f"no arena here could hold the {format_size(claimed)} claimed")

    async def _resume(self, account: Account, resume: pb.OpenArenaRequest.Resume) -> None:
        leased = [(segment.id, segment.size) for segment in resume.leased]
        attached = [(segment.id, segment.size) for segment in resume.attached]
        if before := self.survivors.pop(key_of(resume.token), None):
            self.ledger.accounts.discard(before)
            self.ledger.transfer(before, account, before.holds)
            await self.ledger.release(account, account.all_except(n for n, _ in leased + attached))
        else:
            self.ledger.adopt(account, Record(account.name, leased, attached))
            account.save()

    def _link_ended(self, client: Client, process_ended: bool) -> None:
        """Close the arena. Segments from an earlier broker cannot be revoked, so a client that is
        still alive, perhaps because its resume timed out, becomes a survivor again."""
        account, journal = client.account, client.account.journal
        inherited = Counter(grant for grant in account.holds.elements() if not grant.segment)
        if inherited and journal and not process_ended and journal.locked():
            survivor = self.survivors[journal.key] = self.ledger.open(account.name, 0, journal)
            account.journal = None
            self.ledger.transfer(account, survivor, inherited)
            with contextlib.suppress(OSError):  # an outdated record only overcounts, which is safe
                survivor.save()
        self.tasks.start(self.close(client))

    async def close(self, client: Client, keep: Sequence[int] = ()) -> None:
        """End an arena. Segments to ``keep`` stay charged until they are given back."""
        client.account.closed = True
        client.account.ask_to_trim = None
        self.claims.forget(client)
        if client.rpc_arena:
            await client.rpc_arena.close()
            self._closed_engines.add(client.rpc_arena.engine)
        await self._release(client, client.account.all_except(keep))

    async def give_back(self, client: Client, ids: Sequence[int], all_except: bool = False) -> None:
        """Release the listed segments, or all but those and the ones that an rpc arena leases."""
        check_count(len(ids), limits.BATCH, "segments in one call")
        if all_except:
            own = [grant.id for grant in client.account.leased if client.rpc_arena]
            ids = list(client.account.all_except([*ids, *own]))
        elif client.rpc_arena and any(each in client.rpc_arena.source.in_use for each in ids):
            raise ArenaError("the arena is still using that segment; call Trim first")
        await self._release(client, ids)

    async def _release(self, client: Client, segment_ids: Iterable[int]) -> None:
        """Release segments, and forget the client if it is closed and now holds none."""
        await self.ledger.release(client.account, segment_ids)
        done = client.account.closed and not client.account.holds
        if done and self.clients.get(client.token) is client:
            del self.clients[client.token]
            client.close_page()
            if client.link:
                client.link.end()
            await self.ledger.close(client.account)
            client.log("left", "left")

    async def sweep_for_ever(self) -> None:
        gc.freeze()  # so that a collection skips all that starting up made
        for count in itertools.count():
            await asyncio.sleep(_SWEEP_SECONDS)
            self.sweep()
            # A failed call's traceback can hold a closed engine, with its descriptor and stream,
            # in a reference cycle, and an idle process would never collect it.
            if self._closed_engines and count % _SWEEPS_PER_COLLECTION == 0:
                gc.collect()

    def sweep(self) -> None:
        """Release the memory of survivors that have died, and of arenas that have expired."""
        for key, account in self.survivors.copy().items():
            if account.journal and not account.journal.locked():
                logs.info("left", f"{account.name} left", client=account.name)
                self.tasks.start(self.ledger.close(self.survivors.pop(key)))
        for client in self.clients.values():
            if client.tally.baseline is None:
                client.stats()  # takes a resumed arena's baseline as soon as it has written one
            self._expire_if_due(client)

    def _expire_if_due(self, client: Client) -> None:
        arena, ttl = client.rpc_arena, self.config.ttl
        if client.link or client.account.closed or not (ttl and arena) or arena.busy:
            return
        if self.clock() - max(client.last_call, arena.last_reply) > ttl:
            client.account.closed = True  # at once, so that no later call exposes a segment
            client.log("expired", "made no call in its time to live", logs.warning)
            self.tasks.start(self.close(client, keep=arena.source.maybe_mapped()))
