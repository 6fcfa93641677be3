"""What happens when jobs that share a budget get in each other's way, die or are interrupted."""

import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from arena_client.arena import runtime_of
from arena_client.memory import safe_points
from arena_client.runtime.turns import Use
from tests.faults.sharing.conftest import MIB, on_host, reserved, restart
from tests.support.brokers import eventually
from tests.support.processes import stopped

pytestmark = on_host

DATA = np.arange(1000, dtype="int32")


@pytest.fixture
def pool(cleanup):
    """Leaving does not wait for its threads, since closing their arenas is what ends them."""
    made = ThreadPoolExecutor()
    cleanup.callback(made.shutdown, wait=False)
    return made


def turns(broker):
    return {client.name: client.turn for client in broker.status().clients}


def await_turn(broker, name, state):
    eventually(lambda: turns(broker).get(name) == state)


def use_turn(arena, size="48MiB", **options):
    with arena.turn(size, **options):
        return arena.alloc("40MiB").nbytes


def test_without_turns_the_older_of_two_half_grown_jobs_finishes(small, connect, pool):
    def rest(arena, half):
        try:
            return arena.alloc("24MiB").alive
        finally:
            half.free()

    for first in (0, 1):
        with small.connect(name="older") as older, small.connect(name="younger") as younger:
            jobs = [(arena, arena.alloc("24MiB")) for arena in (older, younger)]
            futures = {n: pool.submit(rest, *jobs[n]) for n in (first, 1 - first)}
            with pytest.raises(ac.OutOfMemoryError, match="older"):
                futures[1].result(25)
            assert futures[0].result(25)


def test_the_older_job_outwaits_a_refused_one_that_is_slow_to_exit(start_broker, connect, pool):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.2")
    older, younger = connect(broker), connect(broker)
    kept = [older.alloc("24MiB"), younger.alloc("24MiB")]
    growing = pool.submit(older.alloc, "24MiB")
    with pytest.raises(ac.OutOfMemoryError):
        younger.alloc("24MiB")
    time.sleep(1.5)  # as a PyTorch job takes to exit, and much longer than --trim-wait
    younger.close()
    assert growing.result(25).alive and kept[0].alive


def test_when_every_holder_waits_the_youngest_is_refused_at_once(small, connect, pool):
    older, younger = connect(small, name="older"), connect(small, name="younger")
    kept = [older.alloc("24MiB"), younger.alloc("24MiB")]
    waiting = pool.submit(use_turn, younger, "64MiB")
    await_turn(small, "younger", "waiting")
    granted = pool.submit(use_turn, older, "64MiB")
    with pytest.raises(ac.OutOfMemoryError, match=r"older' \S+ \S+ cannot go on") as refusal:
        waiting.result(25)
    assert not isinstance(refusal.value, TimeoutError) and kept[1].alive
    younger.close()
    assert granted.result(60)


def test_a_job_with_no_known_peak_grows_alone(small, connect):
    first, second = connect(small, name="first"), connect(small)
    with first.turn():
        with pytest.raises(TimeoutError, match=r"first.* learning"), second.turn(timeout=0):
            pass
        with second.turn("8MiB", timeout=0):
            pass


def test_a_stopped_holder_keeps_its_turn_and_a_killed_one_loses_it(
    small, connect, start_job, pool, caplog
):
    job, waiter = start_job(small), connect(small, name="waiter")
    job.run("a = connect(name='holder'); t = a.turn('48MiB'); t.__enter__(); x = a.zeros(9)")
    with stopped(job.pid), pytest.raises(TimeoutError, match=r"holder.* has held the turn"):
        use_turn(waiter, timeout=0.2)
    assert "'waiter' is waiting for its turn" in caplog.text and "holder" in caplog.text
    assert job.run("a.alloc('40MiB').alive and not x.read().any()")
    granted = pool.submit(use_turn, waiter)
    await_turn(small, "waiter", "waiting")
    job.kill()
    assert granted.result(60)


def test_a_job_killed_while_paused_and_queued_leaves_no_claim(small, connect, start_job):
    job, holder = start_job(small), connect(small)
    job.run("a = connect(name='victim'); x = a.zeros(8 << 20); a.pause()")
    with holder.turn("48MiB"):
        job.start("a.resume()")
        await_turn(small, "victim", "waiting")
        eventually(lambda: "'victim' is waiting for room for 32 MiB" in job.stderr)
        job.kill()
        eventually(lambda: "victim" not in turns(small))
    with holder.turn("64MiB", timeout=30):
        assert small.status().spilled_bytes == 0


def test_the_holder_and_the_queue_outlive_the_broker(start_broker, connect, pool):
    broker = start_broker("--capacity=64MiB")
    holder, waiter = connect(broker, name="holder"), connect(broker, name="waiter")
    with holder.turn("48MiB"):
        kept = holder.from_array(DATA), holder.alloc("40MiB")
        granted = pool.submit(use_turn, waiter)
        await_turn(broker, "waiter", "waiting")
        restart(broker)
        eventually(lambda: turns(broker) == {"holder": "holding", "waiter": "waiting"})
        kept[1].free()
    assert granted.result(60) and np.array_equal(kept[0].read(), DATA)


def test_a_swap_with_no_room_for_its_copy_keeps_the_turn(start_broker, connect, pool):
    broker = start_broker("--capacity=64MiB", "--turn-seconds=0", "--spill-capacity=1KiB")
    arena, use = connect(broker, name="holder"), Use(48 * MIB, None)
    runtime = runtime_of(arena)
    runtime.turns.add(use)
    kept = arena.from_array(DATA)
    granted = pool.submit(use_turn, connect(broker))
    eventually(lambda: runtime.turns.due)
    with pytest.raises(ac.OutOfMemoryError, match="spill-capacity"):
        safe_points.give_way(runtime, None, swap=True)
    assert turns(broker)["holder"] == "holding" and np.array_equal(kept.read(), DATA)
    runtime.turns.remove(use)
    assert granted.result(60)


def test_a_broker_without_claims_is_called_too_old(small, connect):
    arena = connect(small)
    runtime_of(arena).session.claims.terms.ClearField("spill")
    for attempt in (arena.pause, arena.resume, lambda: use_turn(arena)):
        with pytest.raises(ac.ArenaError, match="too old for pauses and turns"):
            attempt()


def test_four_equal_jobs_get_equal_shares(start_broker):
    """benchmarks/turns.py counts the steps. This checks the order, which load cannot change."""
    broker, done = start_broker("--capacity=64MiB", "--turn-seconds=0.25"), threading.Event()
    order = []

    def job(name):
        with broker.connect(name=name) as arena:
            while not done.is_set():
                with arena.turn("48MiB"):
                    if order[-1:] != [name]:
                        order.append(name)
                    if len(order) > 12:
                        done.set()
                    done.wait(0.05)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(job, "abcd"))
    settled = order[max(map(order.index, "abcd")) :][:8]
    assert all(len(set(settled[n : n + 4])) == 4 for n in range(len(settled) - 3))


WATCHED = ("turns", "safe_points", "pausing", "pause", "spill", "claims", "segments", "access")


def interrupted(work, position):
    """Raise KeyboardInterrupt at one of the places where Python runs signal handlers."""
    count, endings = itertools.count(), tuple(f"/{name}.py" for name in WATCHED)

    def profile(frame, event, _):
        watched = event in ("call", "c_return") and frame.f_code.co_filename.endswith(endings)
        if watched and next(count) == position:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(count) > position


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("what", ["pause", "resume", "turn"])
def test_ctrl_c_at_any_point_leaves_the_budget_true_and_the_arena_whole(small, connect, what):
    arena = connect(small, poison=True)
    runtime, kept = runtime_of(arena), arena.from_array(DATA)

    def turn():
        with arena.turn("8MiB"):
            pass

    def agreed():
        status, paused = small.status(), runtime.life.paused
        held = 0 if paused else 2 * MIB
        return (
            status.reserved_bytes == arena.stats().reserved_bytes == held
            and bool(status.spilled_bytes) == paused
            and status.clients[0].claimed_bytes == (8 * MIB if runtime.turns.held else 0)
        )

    work = {"pause": arena.pause, "resume": arena.resume, "turn": turn}[what]
    for position in itertools.count():
        if what == "resume":
            arena.pause()
        if not interrupted(work, position):
            break
        deadline = time.monotonic() + 20
        while not agreed():
            assert time.monotonic() < deadline, (position, small.status())
        assert not runtime.turns.in_use, position
        arena.resume(timeout=30)
        runtime.turns.give_up()
        assert np.array_equal(kept.read(), DATA), position
    assert position > 20 and reserved(small) <= 2 * MIB
