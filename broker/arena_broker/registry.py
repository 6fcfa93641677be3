"""The broker's clients, from opening to the release of their last segment."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from arena_broker import logs
from arena_broker.client import Client
from arena_broker.errors import LimitError, UnknownArenaError, check_count
from arena_broker.holdings import Holdings, HoldingsFile, key_of
from arena_broker.hosted import HostedArena
from arena_broker.hosted_source import HostedSource
from arena_broker.ledger import Account, Grant, Ledger
from arena_broker.link import Links
from arena_broker.meters import Meters, Tally
from arena_broker.tasks import Tasks, in_thread
from arena_broker.terms import Terms
from arena_core.engine import Engine
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_SWEEP_SECONDS = 0.2
_COLLECT_SECONDS = 1.0


class Registry:
    def __init__(
        self,
        terms: Terms,
        ledger: Ledger,
        links: Links,
        meters: Meters,
        holdings: Path,
        handles: Sequence[str],
    ) -> None:
        """``handles`` lists the kinds that work, the preferred first."""
        self.terms = terms
        self.ledger = ledger
        self.links = links
        self.meters = meters
        self.tasks = Tasks()
        self.handles = handles
        self.clients: dict[str, Client] = {}
        self.survivors: dict[str, Account] = {}  # by the key of their holdings
        self.draining = False
        self.failure: str | None = None  # the device's sticky error
        self._holdings = holdings
        self._closed_engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def add_survivors(self, found: Iterable[tuple[HoldingsFile, Holdings]]) -> None:
        for file, holdings in found:
            account = self.survivors[file.key] = Account(holdings.name, 0, file)
            self.ledger.accounts.add(account)
            self.ledger.adopt(account, holdings)
            message = f"{account.name} survives with {format_size(account.leased_bytes)}"
            logs.info("survivor", message, client=account.name, nbytes=account.leased_bytes)

    @property
    def state(self) -> str:
        return "failed" if self.failure else "draining" if self.draining else "serving"

    def require_device(self) -> None:
        if self.failure:
            raise BrokerUnavailableError(f"the broker's device has failed: {self.failure}")

    def require_serving(self) -> None:
        """For what would be lost with the broker. A lease is not, so it is granted to the end."""
        self.require_device()
        if self.draining:
            raise BrokerUnavailableError("the broker is stopping")

    def find(self, token: str, *, even_closed: bool = False, counted: bool = True) -> Client:
        client = self.clients.get(token)
        if not client or (client.closed and not even_closed):
            raise UnknownArenaError(
                "the token is not that of an open arena: it is wrong, or the arena has been "
                "closed, has expired, or was opened on an earlier broker"
            )
        client.rpcs += counted
        client.last_call = time.monotonic()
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
        if len(self.clients) >= self.terms.config.max_clients and not known:
            raise LimitError(f"the broker has its limit of {self.terms.config.max_clients} clients")
        link = self.links.find(request.ticket) if request.ticket else None
        name = limits.check_name(request.name, "an arena's name") or "unnamed"
        quota = self.terms.quota(request)
        policy = self.terms.policy(request, quota)
        if resumed:
            self._check_resume(request.resume, leases)

        token = request.resume.token or secrets.token_urlsafe(24)
        account = Account(f"{name!r} (pid {link.pid})" if link and link.pid else repr(name), quota)
        # With no link there is no way to send a descriptor, so IPC handles are of more use.
        handles = "ipc" if not link and "ipc" in self.handles else self.handles[0]
        totals = self.meters.totals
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
            tally=Tally(totals, resumed=resumed),
        )
        self.ledger.accounts.add(account)
        if link:
            link.claim()
            link.answer = partial(client.answer, self.ledger)
            link.on_end = lambda: self._link_ended(client)
            account.file = HoldingsFile(self._holdings, key_of(token))
            account.ask_to_trim = link.ask_to_trim
        try:
            if resumed:
                await self._resume(account, request.resume)
            if not leases:
                await self._host(client)
        except BaseException:
            await self.close(client)
            raise
        event, mode = "resumed" if resumed else "opened", "lease" if leases else "rpc"
        message = f"{account.name} {event} an arena in {mode} mode"
        logs.info(event, message, mode=mode, quota=quota, **client.log_fields())
        return client

    async def _host(self, client: Client) -> None:
        account = client.account
        source = HostedSource(self.ledger, account, client.handles, linked=bool(client.link))
        engine = await in_thread(lambda: Engine(self.terms.device, source, client.policy))
        hosted = client.hosted = HostedArena(engine, source, self.tasks)
        if client.closed:
            raise UnknownArenaError("the link ended while the arena was being opened")
        account.ask_to_trim = account.ask_to_trim or hosted.trim_if_idle

    def _check_resume(self, resume: pb.OpenArenaRequest.Resume, leases: bool) -> None:
        if not leases:
            raise ValueError("only a leased arena outlives its broker")
        if not 32 <= len(resume.token) <= limits.NAME_BYTES or resume.token in self.clients:
            raise ValueError("the token is not that of an earlier broker's arena")
        segments = [*resume.leased, *resume.attached]
        check_count(len(segments), 2 * limits.SEGMENTS, "segments")
        if key_of(resume.token) in self.survivors:
            return
        # With no record of the client, as when the directory was wiped, its word is taken within
        # what it could be granted anyway.
        leased = sum(segment.size for segment in resume.leased)
        claimed = leased + sum(size for _, size in {(s.id, s.size) for s in resume.attached})
        if leased > self.terms.max_quota or claimed > self.terms.capacity:
            raise ValueError(f"no arena here could hold the {format_size(claimed)} claimed")

    async def _resume(self, account: Account, resume: pb.OpenArenaRequest.Resume) -> None:
        before = self.survivors.pop(key_of(resume.token), None)
        if not before:
            leased, attached = (
                [(segment.id, segment.size) for segment in segments]
                for segments in (resume.leased, resume.attached)
            )
            self.ledger.adopt(account, Holdings(account.name, leased, attached))
            account.save()
            return
        self.ledger.accounts.discard(before)
        self.ledger.transfer(before, account, before.grants)
        await self._release_except(account, (s.id for s in (*resume.leased, *resume.attached)))

    def _link_ended(self, client: Client) -> None:
        """Close its arena. What an earlier broker made cannot be taken back, so if the client
        lives on, as when its resume timed out, it is a survivor again."""
        account, file = client.account, client.account.file
        inherited = [grant for grant in account.grants if not grant.segment]
        assert client.link
        if inherited and file and not client.link.process_ended and file.locked():
            survivor = self.survivors[file.key] = Account(account.name, 0, file)
            account.file = None
            self.ledger.accounts.add(survivor)
            self.ledger.transfer(account, survivor, inherited)
            with contextlib.suppress(OSError):  # a stale record claims too much, which is safe
                survivor.save()
        self.tasks.start(self.close(client))

    async def _release_except(self, account: Account, keep: Iterable[int]) -> None:
        surplus = Counter(grant.id for grant in account.grants) - Counter(keep)
        await self.ledger.release(account, surplus.elements())

    async def close(self, client: Client, keep: Sequence[int] = ()) -> None:
        """End an arena. Segments to ``keep`` stay charged until they are given back."""
        client.closed = client.account.closed = True
        client.account.ask_to_trim = None
        if client.hosted:
            await client.hosted.close()
            self._closed_engines.add(client.hosted.engine)
        await self._release_except(client.account, keep)
        await self._forget_if_empty(client)

    async def give_back(self, client: Client, segment_ids: Sequence[int]) -> None:
        check_count(len(segment_ids), limits.BATCH, "segments in one call")
        if client.hosted and any(each in client.hosted.source.in_use for each in segment_ids):
            raise ArenaError("the arena is still using that segment; call Trim first")
        await self.ledger.release(client.account, segment_ids)
        await self._forget_if_empty(client)

    async def keep_only(self, client: Client, segment_ids: Sequence[int]) -> None:
        check_count(len(segment_ids), limits.BATCH, "segments in one call")
        own = client.account.leased if client.hosted else ()
        await self._release_except(client.account, [*segment_ids, *own])
        await self._forget_if_empty(client)

    async def take_back(self, client: Client, grant: Grant) -> None:
        """Release a segment that its client was never told about."""
        if grant in client.account.grants:
            await self.give_back(client, [grant.id])

    async def _forget_if_empty(self, client: Client) -> None:
        if client.closed and not client.account.grants and self.clients.get(client.token) is client:
            del self.clients[client.token]
            client.close_page()
            if client.link:
                client.link.end()
            await self.ledger.close(client.account)
            logs.info("left", f"{client.account.name} left", **client.log_fields())

    async def sweep(self) -> None:
        """Release dead survivors and expired arenas, for ever."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self._sweep_once()  # apart, or a loop variable would keep a client after it had left

    def _sweep_once(self) -> None:
        for key, account in self.survivors.copy().items():
            if account.file and not account.file.locked():
                logs.info("left", f"{account.name} left", client=account.name)
                self.tasks.start(self.ledger.close(self.survivors.pop(key)))
        for client in self.clients.values():
            if client.tally.baseline is None:
                client.stats()
            self._expire_if_due(client)

    async def collect_closed_engines(self) -> None:
        """Free engines that a failed call's traceback holds in a cycle, for ever.

        Each has a descriptor, a stream and a block table, and an idle process never collects.
        """
        gc.freeze()  # so that a collection skips all that starting up made
        while True:
            await asyncio.sleep(_COLLECT_SECONDS)
            if self._closed_engines:
                gc.collect()

    def _expire_if_due(self, client: Client) -> None:
        hosted, ttl = client.hosted, self.terms.config.ttl
        if client.link or client.closed or not (ttl and hosted) or hosted.busy:
            return
        if time.monotonic() - max(client.last_call, hosted.last_reply) > ttl:
            client.closed = True  # now, so that no call can open a segment after they are listed
            message = f"{client.account.name} made no call in its time to live"
            logs.warning("expired", message, **client.log_fields())
            self.tasks.start(self.close(client, keep=hosted.source.maybe_open()))
