"""The schedule's rules, over seeded random populations of jobs and a clock that the test moves."""

import random
from collections import Counter

import pytest

from arena_broker.budget.schedule import Kind, Request, Schedule

CAPACITY, TURN = 100, 5


class Trainer:
    """It grows from ``resident`` to ``peak`` in each step, as a client that takes turns does."""

    def __init__(self, schedule, peak, resident, learns):
        self.schedule, self.job = schedule, schedule.new_job(CAPACITY)
        self.job.live_bytes = lambda: self.job.held
        self.peak, self.resident, self.learns = peak, resident, learns
        self.request, self.steps, self.yields, self.longest_wait = None, 0, 0, 0

    def ask(self, kind, size):
        self.request = Request(self.job, kind, size)
        self.schedule.ask(self.request)

    def act(self, choose):
        schedule, job = self.schedule, self.job
        if request := self.request:
            self.longest_wait = max(self.longest_wait, schedule.clock() - request.since)
            if request in schedule.queue:
                return
            assert request.granted, "a job was refused, though every job fits in its turn"
            self.request = None
        if not job.turn:
            self.ask(*((Kind.LEARN, job.held) if self.learns else (Kind.TURN, self.peak)))
        elif job.held < self.peak:
            more = choose.randint(1, self.peak - job.held) if choose.random() < 0.3 else 0
            more = more or self.peak - job.held
            if job.held + more > job.claimed:
                self.ask(Kind.LEARN, job.held + more)
            else:
                self.ask(Kind.LEASE, more)
                schedule.settle()
                assert self.request.granted, "a lease within a claim had to wait"
        else:
            self.end_step()

    def end_step(self):
        self.steps += 1
        if self.schedule.wanted_turns().get(self.job):
            assert self.schedule.clock() >= self.job.turn_began + TURN
            self.yields += 1
            self.schedule.count(self.job, self.resident - self.job.held)
            self.schedule.release(self.job)
        elif self.learns:
            self.ask(Kind.TURN, self.peak)
        self.learns = False


def simulate(seed, shapes, learns, ticks=400):
    choose, now = random.Random(seed), 0
    schedule = Schedule(CAPACITY, TURN, 1, lambda: now)
    trainers = [Trainer(schedule, *shape, learns) for shape in shapes]
    for now in range(ticks):  # noqa: B007
        for trainer in choose.sample(trainers, len(trainers)):
            trainer.act(choose)
            before = {each: each.job.charge for each in trainers if not each.request}
            schedule.settle()
            assert schedule.free >= 0 and schedule.used <= CAPACITY
            assert all(each.job.held <= each.job.charge for each in trainers)
            assert all(each.job.charge >= was for each, was in before.items()), "it was revoked"
            assert sum(each.job.learning for each in trainers) <= 1
    return trainers


@pytest.mark.parametrize("learns", [False, True])
def test_no_job_starves_and_none_is_refused(learns):
    for seed in range(15):
        choose = random.Random(seed)
        residents = [choose.randint(0, 8) for _ in range(choose.randint(2, 6))]
        shapes = [(choose.randint(own + 1, CAPACITY - sum(residents)), own) for own in residents]
        for trainer in simulate(seed, shapes, learns):
            assert trainer.steps and trainer.longest_wait <= 4 * TURN * len(shapes), (seed, shapes)


def test_jobs_that_fit_together_never_give_way():
    for seed in range(5):
        cuts = sorted(random.Random(seed).sample(range(1, CAPACITY), 3))
        shapes = [(b - a, 0) for a, b in zip([0, *cuts], [*cuts, CAPACITY], strict=True)]
        assert not any(trainer.yields for trainer in simulate(seed, shapes, False))


@pytest.mark.parametrize("peak", [80, 40, 30])
def test_four_equal_jobs_make_equal_progress(peak):
    steps = [trainer.steps for trainer in simulate(peak, [(peak, 3)] * 4, True, 2000)]
    assert max(steps) <= 1.1 * min(steps)


def test_any_requests_keep_the_budget_and_are_all_answered_in_the_end():
    outcomes = Counter()
    for seed in range(40):
        choose, now = random.Random(seed), 0
        schedule = Schedule(CAPACITY, TURN, 1, lambda: now)  # noqa: B023
        jobs, asked = [schedule.new_job(CAPACITY) for _ in range(4)], []
        for _ in range(150):
            now += choose.random()
            job, kind = choose.choice(jobs), choose.choice([*Kind, None, None, None])
            if not kind:
                schedule.count(job, -choose.randint(0, job.held))
                schedule.count(None, -choose.randint(0, schedule.shared))
                schedule.release(job)
            elif all(each.job is not job for each in schedule.queue):
                asked.append(request := Request(job, kind, choose.randint(1, 70)))
                schedule.ask(request, *([] if request.is_claim else [choose.choice([0, 1])]))
            for request in schedule.settle():
                outcomes[request.granted, bool(request.deadlocked_with)] += 1
                assert all(job.born < request.job.born for job in request.deadlocked_with or ())
            assert schedule.free >= 0, seed
        schedule.count(None, -schedule.shared)
        for _ in jobs:  # each job that is not waiting ends
            for job in set(jobs) - {request.job for request in schedule.queue}:
                schedule.count(job, -job.held)
                schedule.release(job)
            now += 2
            schedule.settle()
        assert not schedule.queue, seed
    assert len(outcomes) == 3


def test_a_turn_is_stretched_to_twenty_switches():
    now = 0
    schedule = Schedule(CAPACITY, TURN, 1, lambda: now)
    holder, waiter = (schedule.new_job(CAPACITY) for _ in range(2))
    holder.switch_seconds = 4  # the waiter has never switched, and counts in the mean as 0
    for job in (holder, waiter):
        schedule.ask(Request(job, Kind.TURN, 80))
    schedule.settle()
    for now, time_up in [(39, False), (40, True)]:  # noqa: B007
        assert schedule.wanted_turns() == {holder: time_up}


def test_a_learner_is_given_room_for_the_peak_of_the_job_that_gave_way():
    schedule = Schedule(CAPACITY, TURN, 1, lambda: 0)
    first, learner = (schedule.new_job(CAPACITY) for _ in range(2))
    schedule.ask(Request(first, Kind.TURN, 80))
    schedule.settle()
    schedule.ask(Request(learner, Kind.LEARN, 0))
    assert not schedule.settle()
    schedule.release(first)
    schedule.settle()
    schedule.ask(Request(first, Kind.TURN, 80))
    assert not schedule.settle()
    assert learner.claimed == 80
