import asyncio
import gc
import io
import math
import multiprocessing
import os
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from examples.numpy_mlp import Trainer
from tests.support.brokers import eventually

MIB = 1 << 20


def in_arena(arena, array):
    return any(
        block.fate == "live" for block in arena._runtime.heap.reports.blocks_at(array.ctypes.data)
    )


def test_arrays_come_from_the_arena_only_inside_the_block(open_host):
    arena = open_host()
    before = np.ones(1000)
    with arena.use("numpy"):
        inside = np.ones(1000)
        del before  # goes back to the allocator that made it
    after = np.ones(1000)
    assert in_arena(arena, inside) and not in_arena(arena, after)
    assert arena.stats().live_bytes == 8192
    del inside
    assert arena.stats().live_bytes == 0


def test_blocks_nest_and_an_exception_restores_the_allocator(open_host):
    outer, inner = open_host(), open_host()
    with outer.use("numpy"):
        with pytest.raises(KeyError), inner.use("numpy"):
            assert in_arena(inner, np.ones(10))
            raise KeyError
        kept = np.ones(10)
        assert in_arena(outer, kept)


def test_tasks_inherit_the_hook(open_host):
    arena = open_host()

    async def make():
        return np.ones(10)

    with arena.use("numpy"):
        made = asyncio.run(make())
    assert in_arena(arena, made)


@pytest.mark.parametrize("count", [0, 1, 1000, 5 * MIB + 3])
def test_zeros_are_zero_where_empty_is_poison(open_host, count):
    with open_host(poison=True).use("numpy"):
        left = np.ones(3)
        assert np.isnan(np.empty(count)).all()
        zeros, right = np.zeros(count), np.ones(MIB)
        assert not zeros.any()
        del zeros
        assert np.isnan(np.empty(count)).all()
        assert left.all() and right.all()


def test_resize_keeps_the_contents(open_host):
    arena = open_host(poison=True)
    with arena.use("numpy"):
        array = np.arange(100)
    array.resize(MIB, refcheck=False)
    assert array[:100].tolist() == list(range(100)) and not array[100:].any()
    array.resize(7, refcheck=False)
    assert array.tolist() == list(range(7))
    assert arena.stats().live_bytes == 256


@pytest.mark.parametrize("debug", [False, True])
def test_realloc_grows_the_arena_without_the_gil(open_host, debug):
    arena = open_host(debug=debug)
    with arena.use("numpy"), arena.scope(reclaim=True):
        parsed = np.fromstring("7 " * 400_000, sep=" ")  # the parser lets go of the GIL
        assert parsed.sum() == 7 * 400_000 and in_arena(arena, parsed)
    assert arena.findings() == []


def test_training_is_bit_identical_and_lazy_state_survives(open_host):
    plain = Trainer(batch=16, inputs=32, hidden=16)
    expected = [plain.step() for _ in range(100)]
    arena = open_host(poison=True)
    with arena.use("numpy"):
        trainer, losses = Trainer(batch=16, inputs=32, hidden=16), []
        for _ in range(100):
            with arena.step():
                losses.append(trainer.step())
            arena.reset()
    assert losses == expected and trainer.digest() == plain.digest()
    moments = [each for pair in trainer.optimizer.moments.values() for each in pair]
    assert arena.stats().survivors == len(moments) == 8
    assert arena.stats().survivor_bytes == sum(-(-m.nbytes // 256) * 256 for m in moments)


@pytest.mark.parametrize("options", [{}, {"poison": True}, {"debug": True, "quarantine": 0}])
def test_a_late_free_never_touches_the_next_owner(open_host, options):
    arena = open_host(**options)
    with arena.use("numpy"):
        with arena.step(reclaim=True) as step:
            stale, kept = np.ones(4096), step.keep(np.ones(10))
        assert not options or all(map(math.isnan, stale.tolist()))
        assert arena.stats().live_blocks == 1 and kept.all()
        owners = [np.full(count, 2.0) for count in (4096, 4000, 16) * 8]
        assert stale.ctypes.data not in [each.ctypes.data for each in owners]
        del stale
        others = [np.full(count, 3.0) for count in (4096, 16) * 8]
        assert all((each == 2).all() for each in owners)
    assert arena.stats().stale_frees == 1
    assert arena.stats().live_blocks == 1 + len(owners) + len(others)


def test_a_reclaiming_step_leaves_other_threads_alone(open_host):
    arena = open_host(poison=True)

    def load():
        with arena.use("numpy"):
            return np.ones(100)

    with ThreadPoolExecutor(1) as loader, arena.step(reclaim=True):
        batch = loader.submit(load).result()
    assert (batch == 1).all()


def test_threads_share_an_arena(open_host):
    arena = open_host(poison=True)

    def churn(seed):
        generator, held = random.Random(seed), []
        with arena.use("numpy"):
            for _ in range(300):
                held.append(np.full(generator.randrange(1, 60_000), float(seed)))
                if len(held) > 20:
                    assert (held.pop(generator.randrange(20)) == seed).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert arena.stats().live_bytes == 0


def test_a_refusal_is_a_memory_error_with_its_reason_logged(open_host, caplog):
    arena = open_host(quota="16MiB")
    with arena.use("numpy"):
        held = np.ones(MIB)
        for make in (np.empty, np.zeros, lambda count: held.resize(count, refcheck=False)):
            for count in (2 * MIB, 1 << 50):
                with pytest.raises(MemoryError):
                    make(count)
        assert held.all() and in_arena(arena, np.ones(1000))
    assert "NumPy was refused memory" in caplog.text and "quota" in caplog.text


def test_garbage_is_collected_before_a_refusal(open_host):
    arena, made = open_host(quota="16MiB"), []

    class Cycle:
        def __del__(self):  # runs while the arena is growing, and there is no room for it
            made.append(np.ones(MIB))

    gc.collect()
    gc.disable()
    try:
        with arena.use("numpy"):
            cycle = Cycle()
            cycle.itself, cycle.array = cycle, np.empty(12 * MIB, np.uint8)
            del cycle
            assert in_arena(arena, np.empty(12 * MIB, np.uint8))
    finally:
        gc.enable()
    assert made[0].all() and not in_arena(arena, made[0])


def test_an_interrupt_during_growth_is_not_lost(open_host, monkeypatch):
    arena = open_host()
    grow = arena._runtime.engine.make_room

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        grow(*args)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    monkeypatch.setattr(arena._runtime.engine, "make_room", interrupted)
    with pytest.raises(KeyboardInterrupt), arena.use("numpy"):
        np.empty(MIB)
        eventually(lambda: False, 5)


def test_reserve_under_the_hook_is_for_numpy(open_host):
    arena = open_host()
    with arena.use("numpy"):
        arena.reserve("16MiB")
        calls = arena.stats().rpcs
        np.ones(MIB)
    assert arena.stats().rpcs == calls


def test_private_pages_are_charged_to_the_budget_and_trimmed(open_host, shared_broker):
    arena = open_host(name="charged", quota="16MiB")
    with arena.use("numpy"):
        array = np.ones(12 * MIB, np.uint8)
    with pytest.raises(ac.OutOfMemoryError):
        arena.alloc("12MiB")
    del array
    arena.alloc("12MiB")


def test_arrays_outlive_the_arena_and_then_let_it_go(shared_broker):
    arena = shared_broker("host").connect(poison=True)
    with arena.use("numpy"):
        array = np.arange(1000.0)
        arena.close()
        late = np.ones(MIB)
    array.resize(2000, refcheck=False)
    assert array.sum() == 499_500 and late.all()
    gone = weakref.ref(arena)
    del arena, array, late
    eventually(lambda: (gc.collect(), gone())[1] is None)


def _in_child(inherited, go, sums):
    go.wait(60)
    seen = inherited[0].sum()
    inherited[0][:] = -1
    inherited[1].resize(MIB, refcheck=False)
    grown = inherited[1].sum()
    inherited.clear()
    sums.send((seen, grown, np.ones(4 * MIB).sum(), np.zeros(100).sum()))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("options", [{"poison": True}, {"debug": True}])
def test_a_forked_child_has_its_own_copy(open_host, options):
    arena, fork = open_host(**options), multiprocessing.get_context("fork")
    go, (sums, sender) = fork.Event(), fork.Pipe(False)
    with arena.use("numpy"):
        arrays = [np.ones(1000), np.ones(10)]
        child = fork.Process(target=_in_child, args=(arrays, go, sender))
        child.start()
        arrays[0][:] = 5
        del arrays[1]
        before = arena.stats()
        go.set()
        assert sums.poll(60) and sums.recv() == (1000, 10, 4 * MIB, 0)
        child.join()
        assert child.exitcode == 0 and arena.stats() == before and (arrays[0] == 5).all()


def test_an_overrun_is_raised_at_the_next_step_and_names_the_line(open_host):
    arena = open_host(debug=True)
    with pytest.raises(ac.CorruptionError) as raised, arena.use("numpy"), arena.step():
        array = np.zeros(100)
        np.lib.stride_tricks.as_strided(array, (101,))[100] = 1
        del array
        np.save(io.BytesIO(), np.ones(5))  # allocating goes on meanwhile
    [finding] = raised.value.findings
    assert finding.kind == "overrun" and os.path.samefile(finding.allocated[0].file, __file__)


def test_a_temporary_that_is_reused_without_the_lock_keeps_the_figures_exact(open_host):
    arena = open_host()
    with arena.use("numpy"):
        with arena.step():
            addresses = {np.empty(100).ctypes.data for _ in range(50)}
            larger, same = np.empty(5000), np.empty(100)
            assert len(addresses) == 1
            assert not np.shares_memory(larger, same)
            assert not np.shares_memory(same, np.empty(100))
            del larger, same
        stats = arena.stats()
        assert (stats.allocations, stats.live_blocks, stats.survivors) == (53, 0, 0)
        np.empty(100)[:] = 7
        assert not np.zeros(100).any()
    assert arena.trim() == stats.reserved_bytes


def test_threads_never_share_a_temporary_while_the_arena_is_trimmed(open_host):
    arena = open_host()

    def work(value):
        with arena.use("numpy"):
            for _ in range(3000):
                array = np.empty(2000)
                array.fill(value)
                assert array[0] == array[-1] == value
                del array

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(work, value) for value in range(3)]
        while not all(each.done() for each in running):
            arena.trim()
    assert [each.result() for each in running] == [None] * 3
    assert arena.stats().live_blocks == 0
