"""Trimming leaves gaps, which are refilled at the same addresses."""

import ctypes
import itertools
import random

import pytest

from arena_core.errors import OutOfMemoryError
from arena_core.sizes import KIB, MIB
from arena_core.spans import merge, subtract
from benchmarks import workloads
from tests.support.local_engine import DEBUG, PLAIN, POISONED, LocalEngine


def play(steps, limit, trim):
    """Return each block's distance from the first, and the most that was ever held."""
    live, addresses = {}, []
    with LocalEngine(limit=limit) as engine:
        for step in steps:
            for name, nbytes in step:
                if nbytes > 0:
                    live[name], address = engine.take(nbytes, private=True)
                    addresses.append(address)
                else:
                    engine.heap.drop(live.pop(name), 0)
            if trim:
                engine.trim()
        peak = engine.heap.reports.counters()["peak_reserved_bytes"]
    return [address - addresses[0] for address in addresses], peak


@pytest.mark.parametrize("name", workloads.TRACES)
def test_a_job_that_is_trimmed_after_each_step_keeps_its_layout_and_its_quota(name):
    beginning, repeating = workloads.looped(workloads.recorded(name))
    steps = [beginning, *itertools.islice(repeating, 6)]
    layout, peak = play(steps, 8192 * MIB, trim=False)
    assert play(steps, peak, trim=True)[0] == layout
    assert play(steps, 8192 * MIB, trim=True)[1] <= peak
    assert name != "gpt2_adamw" or peak <= 668 * MIB


@pytest.mark.parametrize("seed", range(10))
def test_no_trim_moves_a_block_or_raises_the_peak(seed):
    choose, live, steps = random.Random(seed), [], [[("kept", KIB)]]
    for name in range(300):
        if choose.random() < 0.2:
            steps.append([])
        live.append(name)
        steps[-1].append((name, int(2 ** choose.uniform(8, 25))))
        while live and choose.random() < 0.48:
            steps[-1].append((live.pop(choose.randrange(len(live))), 0))
    layout, peak = play(steps, 8192 * MIB, trim=False)
    trimmed_layout, trimmed_peak = play(steps, 8192 * MIB, trim=True)
    assert trimmed_layout == layout and trimmed_peak <= peak


def with_a_gap(engine, size):
    """Leave a gap between two live blocks, and return its block's address."""
    engine.take(2 * MIB - 512 * engine.policy.debug)
    block, address = engine.take(size - 512 * engine.policy.debug)
    engine.take(MIB)
    engine.heap.drop(block, 0)
    assert engine.trim()
    return address


def test_only_the_needed_part_of_a_gap_is_refilled():
    with LocalEngine() as engine:
        address = with_a_gap(engine, 64 * MIB)
        before = engine.source.held
        assert engine.heap.reports.counters()["largest_free_bytes"] <= 2 * MIB
        assert engine.take(3 * MIB)[1] == address
        assert engine.source.held == before + 4 * MIB


def test_a_block_goes_into_mapped_memory_when_its_gap_cannot_be_refilled():
    with LocalEngine() as engine:
        engine.take(2 * MIB)
        blocks = [engine.take(size)[0] for size in (2 * MIB, MIB)]
        engine.heap.drop(blocks[0], 0)
        assert engine.trim() == 2 * MIB
        engine.source.limit = engine.source.held
        ctypes.memset(engine.take(MIB)[1], 1, MIB)
        with pytest.raises(OutOfMemoryError):
            engine.take(MIB)
        engine.source.limit += 2 * MIB
        ctypes.memset(engine.take(2 * MIB)[1], 1, 2 * MIB)


@pytest.mark.parametrize("policy", [PLAIN, POISONED, DEBUG])
def test_a_refilled_gap_holds_poison_and_an_empty_one_is_not_checked(policy):
    with LocalEngine(policy=policy) as engine:
        with_a_gap(engine, 16 * MIB)
        _, address = engine.take(7 * MIB)
        word = ctypes.c_uint32.from_address(address + 6 * MIB).value
        assert bool(word) == bool(policy.word)
        if policy.debug:
            engine.check(0)
            assert engine.corruptions() == []


def test_span_arithmetic_agrees_with_sets():
    choose = random.Random(0)

    def some():
        return [(at, at + choose.randrange(6)) for at in choose.sample(range(30), 5)]

    def cells(spans):
        return [cell for span in spans for cell in range(*span)]

    for _ in range(500):
        spans, others = some(), some()
        assert cells(merge(spans)) == sorted(set(cells(spans)))
        assert cells(subtract(spans, others)) == sorted(set(cells(spans)) - set(cells(others)))
