"""Runs the schedule on the event loop: it wakes those who wait, and asks others to give way."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection

from arena_broker.budget.accounts import Account
from arena_broker.budget.schedule import Request, Schedule
from arena_broker.telemetry.counters import Counters
from arena_proto.link_pb2 import Notice

_TICK_SECONDS = 0.05
_TRIM_SECONDS = 0.1  # between requests for idle memory
_SLOWEST_TRIM_SECONDS = 2.0  # the same, for a claim that earlier requests have not helped


class Waiters:
    def __init__(
        self, schedule: Schedule, accounts: Collection[Account], counters: Counters
    ) -> None:
        self._schedule = schedule
        self._accounts = accounts
        self._counters = counters
        self._on_answer: dict[Request, Callable[[], None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_trim = 0.0

    def join(
        self, request: Request, on_answer: Callable[[], None], seconds: float = math.inf
    ) -> bool:
        """Make a request, and return whether it has to wait. If so, ``on_answer`` is called."""
        self._schedule.ask(request, seconds)
        self.settle()
        if waits := request in self._schedule.queue:
            self._on_answer[request], self._next_trim = on_answer, 0.0
            self._tick_after(0)
        return waits

    async def wait(self, account: Account, request: Request, seconds: float) -> bool:
        """Return whether a request was granted in time."""
        answered = asyncio.Event()
        if self.join(request, answered.set, 0 if account.closed else seconds):
            await answered.wait()
        return request.granted

    def leave(self, *requests: Request) -> None:
        """Take requests out of the queue, as refused."""
        for request in requests:
            if request in self._schedule.queue:
                self._schedule.queue.remove(request)
                self._answer(request)
        self.settle()

    def settle(self) -> None:
        for request in self._schedule.settle():
            self._answer(request)

    def _answer(self, request: Request) -> None:
        self._counters.totals["deadlocks"] += request.deadlocked_with is not None
        if request.is_claim:
            self._counters.waited_seconds += self._schedule.clock() - request.since
        if on_answer := self._on_answer.pop(request, None):
            on_answer()

    def _tick_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._tick)

    def _tick(self) -> None:
        self._ask_to_trim()
        self.settle()
        if not self._schedule.queue:
            return
        wanted = self._schedule.wanted_turns()
        for account in self._accounts:
            if (job := account.job) in wanted:
                turn = Notice.TurnWanted(turn_id=job.turn, time_up=wanted[job])
                account.notify(Notice(turn_wanted=turn))
        soonest = min(request.deadline for request in self._schedule.queue)
        self._tick_after(min(_TICK_SECONDS, soonest - self._schedule.clock()))

    def _ask_to_trim(self) -> None:
        schedule, now = self._schedule, self._schedule.clock()
        if now < self._next_trim:
            return
        # A claim can wait for hours, so the others are disturbed only if that could be enough.
        askers = [request for request in schedule.queue if not request.is_claim]
        claims = (each for each in schedule.shortfalls() if each[0].is_claim)
        askers += [request for request, short in claims if schedule.worth_trimming_for(short)]
        if not askers:
            return
        waited = min(now - each.since if each.is_claim else 0 for each in askers)
        self._next_trim = now + min(max(waited / 4, _TRIM_SECONDS), _SLOWEST_TRIM_SECONDS)
        short = min(max(sum(map(schedule.need, askers)) - schedule.free, 1), schedule.capacity)
        jobs = {request.job for request in askers}
        for other in self._accounts:
            all_claimed = 0 < other.job.held <= other.job.claimed
            if other.ask_to_trim and other.holds and jobs != {other.job} and not all_claimed:
                self._counters.totals["trim_requests"] += 1
                other.ask_to_trim(short)
