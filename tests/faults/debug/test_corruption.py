"""Stale writes and overruns."""

import contextlib
import random

import numpy as np
import pytest

import arena_client as ac
from tests.faults.debug.support import poke, tag


def found_by(action, *arguments):
    with pytest.raises(ac.CorruptionError) as caught:
        action(*arguments)  # noticed
    return caught.value.findings


def dead_address(arena, nbytes=1000):
    with arena.step():  # death
        x = arena.alloc(nbytes)  # birth
        return x.ptr


def test_check_names_the_block_and_offset_of_a_stale_write_once(arena):
    poke(arena, dead_address(arena) + 123)
    (finding,) = found_by(arena.check)
    assert (finding.kind, finding.nbytes, finding.offset) == ("stale-write", 1000, 123)
    assert list(map(tag, (finding.allocated, finding.reclaimed, finding.used))) == [
        "birth",
        "death",
        "noticed",
    ]
    arena.check()  # the poison is whole again
    assert arena.findings() == [finding]


def test_poison_is_verified_before_reuse(open_arena):
    arena = open_arena(debug=True, quarantine=0)
    poke(arena, dead_address(arena) + 999)
    arena.stream.synchronize()
    with pytest.raises(ac.CorruptionError) as caught:
        kept = arena.zeros(250)  # reuse
        arena.reset()  # a GPU's answer is read here
        assert not kept
    (finding,) = caught.value.findings
    assert (finding.offset, tag(finding.allocated), tag(finding.used)) == (999, "birth", "reuse")


def test_poison_is_verified_before_its_segment_is_given_back(arena):
    poke(arena, dead_address(arena) + 8)
    with pytest.raises(ac.CorruptionError) as caught:
        assert arena.trim()
        arena.reset()
    (finding,) = caught.value.findings
    assert (finding.offset, tag(finding.allocated)) == (8, "birth")


def test_guards_are_verified_at_reclaim_whatever_the_size(arena):
    for nbytes in (1, 2, 3, 40, 192, 193, 255, 256, 257, 4096):
        for offset in (nbytes, nbytes + 63, -1, -256):
            with pytest.raises(ac.CorruptionError) as caught, arena.step():  # death
                x = arena.alloc(nbytes)  # birth
                poke(arena, x.ptr, nbytes)
                poke(arena, x.ptr + offset)
            (finding,) = caught.value.findings
            assert (finding.kind, finding.nbytes, finding.offset) == ("overrun", nbytes, offset)
            assert (tag(finding.allocated), tag(finding.reclaimed)) == ("birth", "death")
            assert ("before its start" if offset < 0 else "past its end") in finding.summary


def test_check_verifies_the_guards_of_live_blocks_and_harms_no_data(arena):
    x = arena.from_array(np.arange(10, dtype=np.float32), persistent=True)
    poke(arena, x.ptr + 40, 4)
    (finding,) = found_by(arena.check)
    assert (finding.kind, finding.offset, finding.reclaimed) == ("overrun", 40, ())
    assert x.read().tolist() == list(range(10))


@pytest.mark.parametrize("boundary", ["reset", "mark_step_boundary", "close", "step"])
def test_what_a_finalizer_finds_is_raised_at_the_next_boundary(arena, boundary):
    def step():
        with arena.step():
            pass

    x = arena.alloc(40)
    poke(arena, x.ptr + 40)
    arena.stream.synchronize()
    del x  # finalizer
    (finding,) = found_by(step if boundary == "step" else getattr(arena, boundary))
    assert tag(finding.reclaimed) == "finalizer"
    arena.close()  # and not again


def test_a_finding_does_not_hide_the_exception_that_ends_a_step(arena):
    with pytest.raises(KeyError), arena.step():
        x = arena.alloc(40)
        poke(arena, x.ptr + 40)
        raise KeyError
    assert [each.kind for each in found_by(arena.reset)] == ["overrun"]


def test_close_looks_once_more_and_still_closes(arena):
    poke(arena, dead_address(arena))
    assert [each.kind for each in found_by(arena.close)] == ["stale-write"]
    assert "closed" in repr(arena)
    assert len(arena.findings()) == 1


def test_many_findings_make_a_short_message(arena):
    blocks = [arena.alloc(40) for _ in range(20)]
    for each in blocks:
        poke(arena, each.ptr + 40)
    with pytest.raises(ac.CorruptionError, match=r"and 19 more$") as caught:
        arena.reset()
    assert len(caught.value.findings) == 20


def test_a_late_write_on_a_recorded_stream_is_no_finding(arena):
    side = arena.new_stream()
    x = arena.alloc(1000)
    x.record_stream(side)
    if arena.device == "host":
        side.launch(poke, arena, x.ptr, 1000)
    else:
        poke(arena, x.ptr, 1000, side)
    arena.reset()
    arena.check()
    assert arena.findings() == []


def test_check_needs_debug_mode_and_no_capture(open_arena):
    with pytest.raises(ac.ArenaError, match="debug"):
        open_arena(poison=True).check()
    arena = open_arena(debug=True)
    with arena.capture(), pytest.raises(ac.CaptureError):
        arena.check()


def test_what_a_capture_left_unpoisoned_is_no_finding(arena):
    arena.reserve("1MiB")
    with arena.capture() as graph, arena.scope():
        x = arena.alloc(1000)
        address = x.ptr
    poke(arena, address, 1000)  # a replay
    arena.check()
    graph.release()
    arena.check()
    assert arena.findings() == []


@pytest.mark.parametrize("plant", [False, True])
def test_a_random_program_gets_exactly_the_findings_that_it_earns(open_arena, plant):
    arena = open_arena(debug=True, quarantine="32KiB", quota="32MiB")
    chance, live, planted, found = random.Random(1), [], set(), set()

    @contextlib.contextmanager
    def noting():
        try:
            yield
        except ac.CorruptionError as error:
            found.update((each.kind, each.nbytes, each.offset) for each in error.findings)

    for size in chance.sample(range(1, 20_000), 120):
        with noting():
            live.append(x := arena.alloc(size))
            poke(arena, x.ptr, size)
            if plant and chance.random() < 0.1:
                poke(arena, x.ptr + size)
                planted.add(("overrun", size, size))
        if live and chance.random() < 0.6:
            live.pop(chance.randrange(len(live))).free()
        if chance.random() < 0.1:
            live.clear()
            with noting():
                chance.choice([arena.reset, arena.trim, arena.check])()
    with noting():
        arena.close()
    assert found == planted
    assert bool(planted) == plant


@pytest.mark.standin
def test_on_cuda_one_kernel_checks_many_spans(shared_broker, driver_controls):
    with shared_broker("cuda-fd").connect(debug=True) as arena:
        blocks = [arena.alloc(1000) for _ in range(300)]
        for each in blocks[::50]:
            poke(arena, each.ptr + 1000)
        for action, findings in ((arena.reset, 6), (arena.check, 0)):
            launches = driver_controls.calls("cuLaunchKernel")
            assert len(found_by(action) if findings else action() or ()) == findings
            assert 1 <= driver_controls.calls("cuLaunchKernel") - launches <= 15
