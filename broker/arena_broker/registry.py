"""The broker's clients, from opening to the release of their last segment."""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from arena_broker.client import Client
from arena_broker.errors import LimitError, UnknownArenaError, check_count
from arena_broker.holdings import Holdings, HoldingsFile, key_of
from arena_broker.hosted import HostedArena
from arena_broker.hosted_source import HostedSource
from arena_broker.ledger import Account, Grant, Ledger
from arena_broker.link import Links
from arena_broker.tasks import Tasks, in_thread
from arena_broker.terms import Terms
from arena_core.engine import Engine
from arena_core.errors import ArenaError, BrokerUnavailableError
from arena_core.sizes import format_size
from arena_proto import arena_pb2 as pb
from arena_proto import limits

_log = logging.getLogger("arena.broker")

_SWEEP_SECONDS = 0.2


class Registry:
    def __init__(
        self,
        terms: Terms,
        ledger: Ledger,
        links: Links,
        tasks: Tasks,
        holdings: Path,
        handles: Sequence[str],
    ) -> None:
        """``handles`` lists the kinds that work, the preferred first."""
        self.terms = terms
        self.ledger = ledger
        self.tasks = tasks
        self.handles = handles
        self.clients: dict[str, Client] = {}
        self.survivors: dict[str, Account] = {}  # by the key of their holdings
        self.refusal: str | None = None  # why nothing new is granted
        self._links = links
        self._holdings = holdings

    def add_survivors(self, found: Iterable[tuple[HoldingsFile, Holdings]]) -> None:
        for file, holdings in found:
            account = self.survivors[file.key] = Account(holdings.name, 0, file)
            self.ledger.accounts.add(account)
            self.ledger.adopt(account, holdings)
            _log.info("%s survives with %s", account.name, format_size(account.leased_bytes))

    def require_serving(self) -> None:
        if self.refusal:
            raise BrokerUnavailableError(self.refusal)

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
        if len(self.clients) >= self.terms.config.max_clients:
            raise LimitError(f"the broker has its limit of {self.terms.config.max_clients} clients")
        link = self._links.find(request.ticket) if request.ticket else None
        name = limits.check_name(request.name, "an arena's name") or "unnamed"
        quota = self.terms.quota(request)
        policy = self.terms.policy(request, quota)
        if request.HasField("resume"):
            self._check_resume(request.resume, leases)

        token = request.resume.token or secrets.token_urlsafe(24)
        account = Account(f"{name!r} (pid {link.pid})" if link and link.pid else repr(name), quota)
        # With no link there is no way to send a descriptor, so IPC handles are of more use.
        handles = "ipc" if not link and "ipc" in self.handles else self.handles[0]
        client = self.clients[token] = Client(token, name, account, policy, handles, link)
        self.ledger.accounts.add(account)
        if link:
            link.claim()
            link.answer = partial(client.answer, self.ledger)
            link.on_end = lambda: self.tasks.start(self.close(client))
            account.file = HoldingsFile(self._holdings, key_of(token))
            account.ask_to_trim = link.ask_to_trim
        try:
            if request.HasField("resume"):
                self._resume(account, request.resume)
            if not leases:
                await self._host(client)
        except BaseException:
            await self.close(client)
            raise
        _log.info("%s opened an arena in %s mode", account.name, "lease" if leases else "rpc")
        return client

    async def _host(self, client: Client) -> None:
        account = client.account
        source = HostedSource(self.ledger, account, client.handles, linked=bool(client.link))
        engine = await in_thread(lambda: Engine(self.terms.device, source, client.policy))
        hosted = client.hosted = HostedArena(engine, source, self.tasks)
        if client.closed:
            raise UnknownArenaError("the link ended while the arena was being opened")

        def trim(nbytes: int) -> None:
            work = partial(engine.trim, nbytes, spare_reserved=True)
            if not (hosted.busy or client.closed):
                self.tasks.start(hosted.call(pb.Deferred(), work))

        account.ask_to_trim = account.ask_to_trim or trim

    def _check_resume(self, resume: pb.OpenArenaRequest.Resume, leases: bool) -> None:
        if not leases:
            raise ValueError("only a leased arena outlives its broker")
        if len(resume.token) < 32 or resume.token in self.clients:
            raise ValueError("the token is not that of an earlier broker's arena")
        segments = [*resume.leased, *resume.attached]
        check_count(len(segments), 2 * limits.SEGMENTS, "segments")
        # With no record of the client, as when the directory was wiped, its word is taken within
        # what it could be granted anyway.
        claimed = sum({segment.id: segment.size for segment in segments}.values())
        if key_of(resume.token) not in self.survivors and claimed > self.terms.max_quota:
            raise ValueError(f"no arena here could hold the {format_size(claimed)} claimed")

    def _resume(self, account: Account, resume: pb.OpenArenaRequest.Resume) -> None:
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
        account.leased, account.attached = before.leased, before.attached
        account.leased_bytes = before.leased_bytes
        still_mapped = [segment.id for segment in (*resume.leased, *resume.attached)]
        self.tasks.start(self._release_except(account, still_mapped))

    async def _release_except(self, account: Account, keep: Iterable[int]) -> None:
        surplus = Counter(grant.id for grant in account.grants) - Counter(keep)
        await self.ledger.release(account, surplus.elements())

    async def close(self, client: Client, keep: Sequence[int] = ()) -> None:
        """End an arena. Segments to ``keep`` stay charged until they are given back."""
        client.closed = client.account.closed = True
        client.account.ask_to_trim = None
        if client.hosted:
            await client.hosted.close()
        await self._release_except(client.account, keep)
        await self._forget_if_empty(client)

    async def give_back(self, client: Client, segment_ids: Sequence[int]) -> None:
        check_count(len(segment_ids), limits.BATCH, "segments in one call")
        if client.hosted and any(each in client.hosted.source.in_use for each in segment_ids):
            raise ArenaError("the arena is still using that segment; call Trim first")
        await self.ledger.release(client.account, segment_ids)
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
            _log.info("%s left", client.account.name)

    async def sweep(self) -> None:
        """Release dead survivors and expired arenas, for ever."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for key, account in self.survivors.copy().items():
                if account.file and not account.file.locked():
                    self.tasks.start(self.ledger.close(self.survivors.pop(key)))
            expired = time.monotonic() - self.terms.config.ttl
            for client in self.clients.values():
                hosted = client.hosted
                if client.link or client.closed or not hosted or hosted.busy:
                    continue
                if self.terms.config.ttl and client.last_call < expired:
                    _log.warning("%s made no call in its time to live", client.account.name)
                    self.tasks.start(self.close(client, keep=hosted.source.maybe_open()))
