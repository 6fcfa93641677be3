import collections
import logging

import pytest

from tests.faults.debug.support import tag


def leaks(arena):
    return [each for each in arena.findings() if each.kind == "leak"]


def test_a_growing_site_is_reported_with_its_rate_and_state_made_once_is_not(arena, caplog):
    weights = arena.zeros(1024, persistent=True)
    moments, losses = [], []
    for _ in range(20):
        with arena.step() as step:
            scratch = arena.alloc(4096)
            if not moments:
                moments.append(arena.alloc(8192, persistent=True))
            losses.append(step.keep(arena.alloc(512)))  # leak
            latest = step.keep(arena.alloc(2048))
    (leak,) = arena.findings()
    assert (leak.kind, leak.nbytes, leak.bytes_per_step) == ("leak", 20 * 512, 512)
    assert tag(leak.allocated) == "leak"
    assert "512 B a step" in leak.summary
    assert weights.alive and latest.alive and not scratch.alive
    with caplog.at_level(logging.WARNING, "arena"):
        arena.close()
    assert "leak: " in caplog.text
    assert arena.findings() == [leak]


def grow_every_fifth_step(held, step, allocate):
    if step % 5 == 0:
        held.append(allocate(1024))


def grow_under_a_batch_of_varying_size(held, step, allocate):
    held[-1:] = [allocate(size) for size in (1024, 1024 * (1 + step * 7 % 5))]


def fill_a_window(held, step, allocate):
    held[:] = collections.deque([*held, allocate(1024)], maxlen=12)


def flush_every_twenty_steps(held, step, allocate):
    held[:] = [*held, allocate(1024)] if step % 20 else []


def warm_up_for_five_steps(held, step, allocate):
    if step < 5:
        held.append(allocate(1024))


def vary_in_size(held, step, allocate):
    held[:] = [allocate(1024 * (1 + step * 7 % 5))]


def creep_up_to_the_largest_size(held, step, allocate):
    held[:] = [allocate(1024 * (100 + step // 2 if step % 2 else 100))]


@pytest.mark.parametrize(
    ("program", "rate"),
    [
        (grow_every_fifth_step, 1024 / 5),
        (grow_under_a_batch_of_varying_size, 1024),
        (fill_a_window, None),
        (flush_every_twenty_steps, None),
        (warm_up_for_five_steps, None),
        (vary_in_size, None),
        (creep_up_to_the_largest_size, None),
    ],
)
def test_only_growth_that_goes_on_is_a_leak(open_host, program, rate):
    arena, held = open_host(), []
    for step in range(99):
        program(held, step, lambda size: arena.alloc(size, persistent=True))
        arena.reset()
    rates = [each.bytes_per_step for each in leaks(arena)]
    assert rates == ([pytest.approx(rate, rel=0.1)] if rate else [])
