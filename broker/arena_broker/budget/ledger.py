"""Tracks who holds which segment, and whether there is room for another.

Bytes are counted from before a segment is made until after it is destroyed, so what exists never
exceeds the capacity. Everything here runs on the event loop.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from arena_broker import logs
from arena_broker.budget import refusals
from arena_broker.budget.accounts import Account, Grant
from arena_broker.budget.descriptors import Descriptors
from arena_broker.budget.journal import Journal, Record
from arena_broker.budget.schedule import Kind, Request, Schedule
from arena_broker.budget.waiters import Waiters
from arena_broker.errors import NotFoundError, UnknownArenaError, check_count
from arena_broker.tasks import in_thread, in_thread_or_here
from arena_broker.telemetry.counters import Counters
from arena_core.devices.base import Device, Segment
from arena_core.errors import ArenaError, OutOfMemoryError
from arena_core.sizes import round_up
from arena_proto import limits

_REFUSAL_LOG_SECONDS = 5.0  # the least time between log lines about one client


@dataclass(eq=False)
class Ledger:
    device: Device
    capacity: int
    counters: Counters
    zero: bool
    trim_wait: float
    descriptors: Descriptors
    turn_seconds: float = 10

    def __post_init__(self) -> None:
        self.accounts: set[Account] = set()
        self.grants: dict[int, Grant] = {}
        self.schedule = Schedule(self.capacity, self.turn_seconds, self.trim_wait, time.monotonic)
        self.waiters = Waiters(self.schedule, self.accounts, self.counters)

    @property
    def used(self) -> int:
        return self.schedule.used

    def open(self, name: str, quota: int, journal: Journal | None = None) -> Account:
        self.accounts.add(
            account := Account(name, quota, journal, job=self.schedule.new_job(quota))
        )
        return account

    async def grant(
        self,
        account: Account,
        least: int,
        wanted: int,
        kind: str,
        wait: bool,
        draft: bool = False,
        patience: float = 0,
    ) -> Grant:
        """Make a segment of ``wanted`` bytes, or of ``least`` if there is no room for that.

        ``kind`` is fd, ipc or private. A ``draft`` of a named buffer is outside the quota.
        ``patience`` is the most seconds that the caller would wait for a refused job to exit.
        """
        latest = self.schedule.clock() + patience
        asked = account.in_flight + 1
        check_count(asked, limits.GRANTS_IN_FLIGHT, "requests for memory at once")
        check_count(len(account.holds) + asked, limits.SEGMENTS, "segments")
        if kind == "fd":
            self.descriptors.require(asked, "another segment")
        least, wanted = (round_up(n, self.device.granularity) for n in (least, max(least, wanted)))
        room = self.capacity if draft else account.quota - account.leased_bytes
        if least > room and not draft:
            raise self.note_refusal(account, refusals.over_quota(account, least))
        if least < wanted <= min(room, self.schedule.spare(account.job)):
            with contextlib.suppress(OutOfMemoryError):  # the device has less room than the budget
                return await self._grant(account, wanted, kind, wait, draft, latest)
        return await self._grant(account, least, kind, wait, draft, latest)

    async def _grant(
        self, account: Account, size: int, kind: str, wait: bool, draft: bool, latest: float
    ) -> Grant:
        charged = 0 if draft else size
        account.in_flight += 1
        account.pending_bytes += charged
        try:
            own = sum(grant.size for grant in account.leased)
            seconds = self.trim_wait if wait and own + size <= self.capacity else 0
            request = Request(account.job, Kind.DRAFT if draft else Kind.LEASE, size, latest=latest)
            if not await self.waiters.wait(account, request, seconds):
                raise self.refuse(account, request)
            segment = await self._create(account, size, kind, draft)
        finally:
            account.pending_bytes -= charged
            account.in_flight -= 1

        grant = self.grants[segment.id] = Grant(segment.id, size, segment, not draft, holds=1)
        account.holds[grant] = 1
        try:
            if account.closed:
                raise UnknownArenaError("the arena was closed while its segment was being made")
            account.save()
        except (OSError, ArenaError):
            await self.release(account, [grant.id])
            raise
        return grant

    async def _create(self, account: Account, size: int, kind: str, draft: bool) -> Segment:
        """Make a segment from bytes that have been taken, and put them back if that fails."""
        segment_id = secrets.randbits(63) | 1  # unique across brokers too
        if kind == "private":
            return Segment(segment_id, size)
        try:
            return await in_thread(
                lambda: self.device.create(segment_id, size, kind, zero=self.zero, draft=draft)
            )
        except BaseException:
            self.schedule.count(None if draft else account.job, -size)
            self.waiters.settle()
            raise

    def attach(self, account: Account, grant: Grant) -> None:
        attached = account.holds.total() - len(account.leased)
        check_count(attached + 1, limits.SEGMENTS, "attachments")
        account.holds[grant] += 1
        try:
            account.save()
        except OSError:
            account.holds -= Counter([grant])
            raise
        grant.holds += 1

    def adopt(self, account: Account, record: Record) -> None:
        """Count segments that an earlier broker made, even if they exceed the capacity."""
        for leased, entries in ((True, record.leased), (False, record.attached)):
            for segment_id, size in entries:
                grant = self.grants.get(segment_id)
                if grant and (leased or grant.segment or not grant.published):
                    continue  # the segment belongs to another account
                if not grant:
                    grant = Grant(segment_id, size, None, leased, published=not leased)
                    self.grants[segment_id] = grant
                    self.schedule.count(account.job if leased else None, size)
                grant.holds += 1
                account.holds[grant] += 1

    def transfer(self, source: Account, target: Account, holds: Counter[Grant]) -> None:
        """Move holds between a survivor's account and that of its open arena."""
        source.holds, target.holds = source.holds - holds, target.holds + holds
        leased = sum(grant.size for grant in holds if grant.leased)
        self.schedule.count(source.job, -leased)
        self.schedule.count(target.job, leased)

    def held_by(self, account: Account, segment_id: int) -> Grant:
        grant = self.grants.get(segment_id)
        if not grant or grant not in account.holds:
            raise NotFoundError(f"this arena does not hold segment {segment_id}")
        return grant

    async def release(self, account: Account, segment_ids: Iterable[int]) -> None:
        """End one hold for each time that a segment is listed. On an error, none is ended."""
        counts = Counter(self.held_by(account, segment_id) for segment_id in segment_ids)
        for grant, count in counts.items():
            if count > account.holds[grant]:
                raise ValueError(f"segment {grant.id} is returned more often than it is held")
        for grant, count in counts.items():
            grant.holds -= count
        account.holds -= counts
        gone = [self.grants.pop(grant.id) for grant in counts if not grant.holds]
        with contextlib.suppress(OSError):  # an outdated record only overcounts, which is safe
            account.save()
        # A reader's forked child may still map a named buffer, so that is not revoked and zeroed.
        made = [(g.segment, not g.published) for g in gone if g.segment and not g.segment.private]
        if made:
            await in_thread_or_here(lambda: self._destroy(made))
        for grant in gone:
            self.schedule.count(account.job if grant.leased else None, -grant.size)
        self.waiters.settle()  # at once, before the client that released the bytes can ask again

    async def close(self, account: Account) -> None:
        account.closed = True
        journal, account.journal = account.journal, None
        try:
            await self.release(account, account.all_except(()))
        finally:
            self.accounts.discard(account)
            if journal:
                journal.remove()

    def _destroy(self, segments: list[tuple[Segment, bool]]) -> None:
        for segment, revoke in segments:
            try:
                self.device.destroy(segment, revoke=revoke)
            except ArenaError as error:
                logs.error("device_error", f"a segment could not be freed: {error}")

    def refuse(self, account: Account, request: Request) -> OutOfMemoryError:
        """Return the error for a request that found no room."""
        error = refusals.over_capacity(self.schedule, self.accounts, request)
        return self.note_refusal(account, error)

    def note_refusal(self, account: Account, error: OutOfMemoryError) -> OutOfMemoryError:
        """Count and log a refusal, and return it to be raised."""
        reason = "quota" if error.over_quota else "capacity"
        self.counters.refusals[reason] += 1
        if (now := time.monotonic()) >= account.quiet_until:
            account.quiet_until = now + _REFUSAL_LOG_SECONDS
            name, nbytes = account.name, error.requested
            message = f"{name} was refused memory: {error}"
            logs.info("refused", message, client=name, reason=reason, nbytes=nbytes)
        return error
