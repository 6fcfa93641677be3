"""Taking turns, on each device. What can go wrong is in tests/faults/sharing."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from arena_client import aio
from tests.support.brokers import Broker, eventually
from tests.support.rig import MIB, in_lease_mode, on_host

on_each_device = pytest.mark.parametrize("backend", ["host", "cuda-fd"])
DATA = np.arange(1000, dtype="float32")


@pytest.fixture(scope="module")
def _tight_brokers():
    running = {}
    yield running
    for broker in running.values():
        broker.close()


@pytest.fixture
def tight(_tight_brokers, backend, cuda_env, driver_controls):
    """An empty broker of 64 MiB, with short turns."""
    if backend not in _tight_brokers:
        device = [] if backend == "host" else ["--device=0", "--handles=fd"]
        flags = [*device, "--capacity=64MiB", "--turn-seconds=0.05", "--trim-wait=30"]
        _tight_brokers[backend] = Broker(*flags, env=cuda_env)
    broker = _tight_brokers[backend]
    eventually(lambda: not broker.status().clients)
    return broker


def turns(broker):
    return {client.name: client.turn for client in broker.status().clients}


def step(arena, mebibytes=40):
    """Grow to the peak in two halves, as jobs that would otherwise meet in the middle do."""
    first = arena.alloc(mebibytes * MIB // 2)
    time.sleep(0.005)
    second = arena.alloc(mebibytes * MIB // 2)
    first.free(), second.free()


@on_each_device
@pytest.mark.parametrize("size", ["42MiB", None])
def test_jobs_that_do_not_fit_together_alternate(tight, size):
    order, done = [], threading.Event()

    def job(name):
        with tight.connect(name=name) as arena:
            kept = arena.from_array(DATA)
            try:
                while not done.is_set():
                    with arena.turn(size, timeout=60):
                        step(arena)
                        if order[-1:] != [name]:
                            order.append(name)
                    if len(order) >= 3:
                        break
            finally:
                done.set()
            return np.array_equal(kept.read(), DATA)

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(job, "ab"))
    assert len(order) >= 3


@on_each_device
@pytest.mark.parametrize("size", ["20MiB", None])
def test_jobs_that_fit_together_make_no_call_in_a_steady_step(tight, size):
    with tight.connect(name="a") as a, tight.connect(name="b") as b:

        def steps(count):
            for arena in [a] * count + [b] * count:
                with arena.turn(size, timeout=60):
                    step(arena, 20)
            return a.stats().rpcs, b.stats().rpcs, tight.status().totals.turns

        steps(2)
        assert steps(1) == steps(10)
        assert turns(tight) == {"a": "holding", "b": "holding"}


@on_each_device
def test_an_unused_turn_gives_way_even_to_a_job_that_takes_none(tight):
    with tight.connect() as taker, tight.connect() as plain:
        with taker.turn("48MiB"):
            step(taker)
        assert plain.alloc("60MiB").alive


@on_each_device
def test_a_small_survivor_keeps_little_of_a_large_block_s_room(tight):
    with tight.connect() as taker, tight.connect() as other:
        with taker.turn("48MiB"):
            first = taker.alloc("2MiB")
            taker.alloc("40MiB").free()
            survivor = taker.alloc(1)
        with other.turn("60MiB", timeout=20):
            assert first.alive and survivor.alive


@on_each_device
def test_a_pause_gives_the_turn_up_and_the_resume_takes_it_again(tight):
    with tight.connect(name="a") as a, tight.connect(name="b") as b, a.turn("48MiB"):
        kept = a.from_array(DATA)
        with a.paused():
            with pytest.raises(ac.PausedError):
                a.alloc("8MiB")
            with b.turn("64MiB", timeout=60):
                step(b, 64)
        assert turns(tight) == {"a": "holding", "b": ""}
        assert np.array_equal(kept.read(), DATA)


@on_host
def test_a_turn_that_was_too_small_waits_for_the_rest(tight):
    with tight.connect(name="a") as a, tight.connect(name="b") as b, ThreadPoolExecutor() as pool:

        def overrun():
            with a.turn("8MiB"):
                step(a)

        with b.turn("48MiB"):
            with a.turn("8MiB", timeout=0.05), pytest.raises(TimeoutError, match=r"allocate.*'b'"):
                step(a)
            grown = pool.submit(overrun)
            eventually(lambda: turns(tight)["a"] == "waiting")
        grown.result(60)


@on_host
def test_turns_nest_and_threads_share_one(tight):
    with tight.connect(name="a") as a, tight.connect() as b, ThreadPoolExecutor() as pool:

        def visit():
            with a.turn("8MiB"):
                step(a, 8)

        with a.turn("8MiB"), a.turn("48MiB"):
            pool.submit(visit).result(60)
            with pytest.raises(TimeoutError), b.turn("32MiB", timeout=0.2):
                pass
        with b.turn("32MiB", timeout=60):
            pass


@on_host
@in_lease_mode
def test_what_cannot_work_is_refused_with_the_reason(open_arena, monkeypatch):
    arena = open_arena(quota="8MiB")
    for options, error, words in [
        ({"size": "9MiB"}, ac.OutOfMemoryError, "quota"),
        ({"size": -1}, ValueError, "a turn's size"),
        ({"size": "lots"}, ValueError, "a turn's size"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": "1"}, TypeError, "timeout"),
    ]:
        with pytest.raises(error, match=words), arena.turn(**options):
            pass
    with pytest.raises(ac.ArenaError, match="lease mode"), open_arena(mode="rpc").turn():
        pass
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ac.ArenaError, match="WORLD_SIZE is 2"), arena.turn():
        pass


@on_host
def test_asyncio_takes_turns_and_a_cancelled_task_leaves_the_queue(tight):
    async def take(arena):
        async with arena.turn("48MiB"):
            return (await arena.alloc("48MiB")).nbytes

    async def main():
        async with await aio.connect(tight.socket, name="a", timeout=60) as a:
            with tight.connect(name="b") as b, b.turn("48MiB"):
                task = asyncio.ensure_future(take(a))
                await asyncio.to_thread(eventually, lambda: turns(tight)["a"] == "waiting")
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                assert turns(tight) == {"a": "", "b": "holding"}
                task = asyncio.ensure_future(take(a))
            return await task

    assert asyncio.run(main()) == 48 * MIB
