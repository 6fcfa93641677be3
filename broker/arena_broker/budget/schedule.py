"""The rules for who gets memory next, and who is asked to give way. This file does no I/O.

1. A job is charged what it holds or what it has claimed, whichever is more. Nothing is granted
   that would take the charges past the capacity, and nothing is revoked.
2. Claims are served in order of arrival. A later request goes first only if that cannot delay the
   earlier one, or if it comes from a job that has to finish before the earlier one can fit.
3. A job in the middle of its turn is served before all others, since it cannot give way.
4. A job is asked for its turn only when another waits and its time is up.
5. One job at a time learns its peak. It is assumed to need as much as the largest known peak.
6. If holders wait for each other, the youngest is refused. The others wait longer, so that it has
   time to exit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

_SWITCHES_PER_TURN = 20  # a turn is at least this many times as long as a switch
_EXIT_SECONDS = 5.0  # for a job that has been refused to give its memory back


class Kind(Enum):
    LEASE = auto()  # a segment
    DRAFT = auto()  # a segment for a named buffer, which no job is charged for
    CLAIM = auto()  # room for the job to hold a number of bytes in all
    TURN = auto()  # a claim that the job gives up when it is asked to
    LEARN = auto()  # a turn for a job that knows only a lower bound of its peak


@dataclass(eq=False)
class Job:
    born: int = 0  # a younger job has a higher number
    quota: int = 0
    held: int = 0  # in segments, including those being made or destroyed
    claimed: int = 0
    turn: int = 0  # the number of the turn that it holds, or 0
    turn_began: float = 0.0
    learning: bool = False
    peak: int = 0  # the size of the last turn that it asked for
    switch_seconds: float = 0.0
    refused_at: float = -math.inf  # after a wait, if nothing has been granted to it since
    live_bytes: Callable[[], int] = lambda: 0

    @property
    def charge(self) -> int:
        return max(self.held, self.claimed)

    @property
    def idle(self) -> int:
        """The most that trimming the job could add to the free bytes."""
        return self.charge - max(self.claimed, min(self.live_bytes(), self.held))


@dataclass(eq=False)
class Request:
    job: Job
    kind: Kind
    size: int
    since: float = 0.0
    deadline: float = math.inf
    latest: float = -math.inf  # until when its caller would wait for a refused job to exit
    granted: bool = False
    extended: bool = False
    peak_seen: int = 0  # the largest peak of the jobs that gave way while this request waited
    deadlocked_with: list[Job] | None = None
    # For a claim: what each job has been charged ever since before it arrived, or for a turn that
    # was ahead of it, and the jobs that have waited their time behind it.
    older: dict[Job, int] = field(default_factory=dict)
    passed_by: set[Job] = field(default_factory=set)

    @property
    def is_claim(self) -> bool:
        return self.kind not in (Kind.LEASE, Kind.DRAFT)


@dataclass(eq=False)
class Schedule:
    """Call ``settle`` after each change, and as time passes while ``queue`` is not empty."""

    capacity: int
    turn_seconds: float
    trim_wait: float
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self.queue: list[Request] = []
        self.turns = 0  # granted so far
        self.shared = 0  # bytes in named buffers and their drafts
        self._jobs: set[Job] = set()  # those with a charge or a turn
        self._births = itertools.count(1)

    @property
    def used(self) -> int:
        return self.shared + sum(job.held for job in self._jobs)

    @property
    def free(self) -> int:
        return self.capacity - self.shared - sum(job.charge for job in self._jobs)

    def spare(self, job: Job) -> int:
        """Return how much a job can lease without touching what others wait for."""
        return job.charge - job.held + max(self.free - sum(map(self.need, self.queue)), 0)

    def need(self, request: Request) -> int:
        """Return how many free bytes a request would take."""
        job, total = request.job, request.size
        if not request.is_claim:
            total += job.held
        elif request.kind is Kind.LEARN and not job.turn:
            peaks = [each.peak for each in (*self._jobs, *self._waiting())]
            obtainable = job.charge + self.free + sum(j.charge for j in self._running() if j.turn)
            total = max(total, min(max([request.peak_seen, *peaks]), job.quota, obtainable))
        return max(total - job.charge, 0)

    # Changes.

    def new_job(self, quota: int) -> Job:
        return Job(next(self._births), quota)

    def count(self, job: Job | None, nbytes: int) -> None:
        """Add to or take from what a job holds, or with None, what named buffers do."""
        if job:
            job.held += nbytes
            self._note(job)
        else:
            self.shared += nbytes

    def ask(self, request: Request, seconds: float = math.inf) -> None:
        request.since = self.clock()
        request.deadline = request.since + seconds
        if request.is_claim:
            request.older = {job: job.charge for job in self._jobs}
        if request.kind is Kind.TURN:
            request.job.peak = request.size
        self.queue.append(request)
        self.queue.sort(key=lambda each: not each.job.turn)

    def restore(self, job: Job, kind: Kind, size: int) -> None:
        """Give a job the claim that an earlier broker granted, as far as there is room."""
        self._grant(Request(job, kind, min(size, job.charge + max(self.free, 0))), 0)

    def release(self, job: Job) -> None:
        job.claimed, job.turn, job.learning = 0, 0, False
        for request in self.queue:  # a job that holds nothing is unknown until it asks again
            request.peak_seen = max(request.peak_seen, job.peak)
        self._note(job)

    def settle(self) -> list[Request]:
        """Grant what can be granted, refuse what must be, and return those requests."""
        answered = []
        while self.queue and (request := self._serve() or self._expire() or self._break_deadlock()):
            self.queue.remove(request)
            answered.append(request)
            if request.granted:
                request.job.refused_at = -math.inf
            elif request.deadline > request.since:
                request.job.refused_at = self.clock()
        return answered

    def _note(self, job: Job) -> None:
        if job.charge or job.turn:
            self._jobs.add(job)
        else:
            self._jobs.discard(job)
        for request in self.queue:
            if job in request.older:
                request.older[job] = min(request.older[job], job.charge)

    def _serve(self) -> Request | None:
        free = self.free
        for request in self.queue:
            need = self.need(request)
            if need <= max(free, 0) and not (self._learner_before(request) or self.behind(request)):
                self._grant(request, need)
                return request
        return None

    def _grant(self, request: Request, need: int) -> None:
        job, request.granted = request.job, True
        if request.kind is Kind.LEASE:
            job.held += request.size
        elif request.kind is Kind.DRAFT:  # what the free bytes lack comes out of the job's claim
            self.shared += request.size
            if self.free < 0:
                job.claimed = max(job.claimed + self.free, 0)
        else:
            job.claimed = job.charge + need if need else request.size
            job.learning = request.kind is Kind.LEARN
            if request.kind is Kind.CLAIM:
                job.turn = 0
            elif not job.turn:
                self.turns += 1
                job.turn, job.turn_began = self.turns, self.clock()
                for later in self.queue:
                    if later.is_claim and later.since >= request.since:
                        later.older[job] = job.charge
        self._note(job)

    def _expire(self) -> Request | None:
        now = self.clock()
        request = next((each for each in self.queue if each.deadline <= now), None)
        if not request:
            return None
        job, short = request.job, self.need(request) - self.free
        if short <= 0:  # a job that was running before a claim arrived is delayed, but not refused
            for each in self.queue:
                if each.older.get(job):
                    each.passed_by.add(job)
            return self._serve() or request
        # Of two holders whose time runs out together, the younger is refused and the older stays.
        if job.held and request.deadline > request.since and not request.extended:
            for other in self.queue:
                if not other.is_claim and other.job.born > job.born and other.job.held >= short:
                    request.extended, request.deadline = True, now + self.trim_wait
                    return other
        if job.held and request.deadline > request.since:
            leaving = [each.refused_at for each in self._running() if each.held >= short]
            until = min(max(leaving, default=now - _EXIT_SECONDS) + _EXIT_SECONDS, request.latest)
            if until > now:
                request.deadline = until
                return self._expire()
        return request

    def _break_deadlock(self) -> Request | None:
        stuck = [each for each in self.queue if each.job.charge]
        holders = {each.job for each in stuck}
        # A lone lease is left to its deadline, since a named buffer may be released in time.
        if len(holders) < 2 and not any(each.is_claim for each in stuck):
            return None
        short = min(map(self.need, stuck)) - self.free - sum(j.charge for j in self._running())
        if short <= 0:
            return None
        may_come = self.shared + sum(job.idle for job in holders)
        if short <= may_come and self.clock() < max(r.since for r in stuck) + self.trim_wait / 2:
            return None
        youngest = max(stuck, key=lambda each: each.job.born)
        youngest.deadlocked_with = [job for job in holders if job is not youngest.job]
        return youngest

    # Who waits for whom.

    def _waiting(self) -> set[Job]:
        return {request.job for request in self.queue}

    def _running(self) -> set[Job]:
        return self._jobs - self._waiting()

    def _learner_before(self, request: Request) -> Job | None:
        if request.kind is not Kind.LEARN or request.job.turn:
            return None
        return next((job for job in self._jobs if job.learning), None)

    def behind(self, request: Request) -> Request | None:
        """Return an earlier claim that this request may not pass."""
        job, need = request.job, self.need(request)
        if job.turn or not (need or request.kind is Kind.LEARN):
            return None
        for earlier in itertools.takewhile(lambda each: each is not request, self.queue):
            if not earlier.is_claim or earlier.job is job or job in earlier.passed_by:
                continue
            if self._learner_before(earlier) or earlier.size > self.capacity - self.shared:
                continue  # it is not this request's bytes that the earlier one waits for
            short, running = self.need(earlier) - self.free, self._running()
            if job.charge and short > sum(each.charge for each in running):
                continue
            if short + need > sum(earlier.older.get(each, 0) for each in running):
                return earlier
        return None

    # Who should give way.

    def shortfalls(self) -> Iterator[tuple[Request, int]]:
        """Yield each request that waits only for bytes, with how many it lacks."""
        for request in self.queue:
            if not (self._learner_before(request) or self.behind(request)):
                yield request, self.need(request) - self.free

    def worth_trimming_for(self, short: int) -> bool:
        return 0 < short <= sum(job.idle for job in self._jobs)

    def wanted_turns(self) -> dict[Job, bool]:
        """Return the holders whose turns are waited for, each with whether its time is up."""
        holders = sorted((j for j in self._running() if j.turn), key=lambda job: -job.charge)
        wanted = {job for job in map(self._learner_before, self.queue) if job in holders}
        obtainable = sum(job.charge if job in holders else job.idle for job in self._jobs)
        short = next((short for _, short in self.shortfalls() if short <= obtainable), 0)
        covered = smallest = 0
        for job in holders if short > 0 else []:  # a small job is spared if larger ones will do
            if covered < short:
                covered, smallest = covered + job.charge, job.charge
            if job.charge >= min(smallest, short):
                wanted.add(job)
        # All turns are equally long, so that equal jobs make equal progress.
        queued = {each.job for each in self.queue if each.kind in (Kind.TURN, Kind.LEARN)}
        costs = [job.switch_seconds for job in queued.union(holders)]
        seconds = max(self.turn_seconds, _SWITCHES_PER_TURN * sum(costs) / max(len(costs), 1))
        return {job: self.clock() >= job.turn_began + seconds for job in wanted if job}
