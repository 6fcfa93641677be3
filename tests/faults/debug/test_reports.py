"""Three places in every report, all of them the user's."""

import asyncio
import json
import threading

import numpy as np
import pytest

import arena_client as ac
from arena_core.sizes import MIB
from tests.faults.debug.support import raw_view, tag


def by_free(arena):
    x = arena.zeros(4)  # birth
    x.free()  # death
    return x, "free() in step 0"


def by_scope(arena):
    with arena.scope("outer"), arena.scope("inner"):  # death
        x = arena.from_array(np.ones(4, np.float32))  # birth
    return x, "the exit of scope 'inner' (depth 1) in step 0"


def by_step(arena):
    arena.reset()
    with arena.step():  # death
        x = arena.alloc(16)  # birth
    return x, "the end of step 1"


def by_reset(arena):
    x = arena.empty(4)  # birth
    arena.reset()  # death
    return x, "the reset that ended step 0"


def by_the_last_unpin(arena):
    x = arena.empty(4)  # birth
    x.pin()
    x.free()
    x.unpin()  # death
    return x, "free() in step 0"


@pytest.mark.parametrize("kill", [by_free, by_scope, by_step, by_reset, by_the_last_unpin])
def test_a_use_after_free_names_birth_death_and_use(arena, kill):
    x, cause = kill(arena)
    with pytest.raises(ac.UseAfterFreeError) as caught:
        x.read()  # use
    (finding,) = caught.value.findings
    places = finding.allocated, finding.reclaimed, finding.used
    assert list(map(tag, places)) == ["birth", "death", "use"]
    assert finding.summary.endswith(cause)
    assert {frame.file for place in places for frame in place} == {__file__}
    assert [frame.function for frame in finding.allocated][:1] == [kill.__name__]
    assert "x.read()  # use" in str(caught.value)
    assert arena.findings() == [finding]
    assert json.loads(json.dumps(finding.as_dict()))["used"][0]["file"] == __file__


def test_require_live_names_each_dead_operand(arena):
    weights = arena.zeros(4, persistent=True)
    a = arena.zeros(4)  # first
    b = arena.zeros(4)  # second
    ac.require_live(weights, a, bias=b)
    arena.reset()
    with pytest.raises(ac.UseAfterFreeError) as caught:
        ac.require_live(weights, a, bias=b)  # use
    first, second = caught.value.findings
    assert first.summary.startswith("operand 1 is") and tag(first.allocated) == "first"
    assert second.summary.startswith("operand 'bias' is") and tag(second.allocated) == "second"
    assert tag(first.used) == tag(second.used) == "use"


def test_without_debug_the_error_names_the_step_and_says_how_to_learn_more(open_arena):
    x, cause = by_step(open_arena())
    with pytest.raises(ac.UseAfterFreeError, match=f"(?s){cause}.*debug=True"):
        x.read()


def test_the_report_says_where_a_raw_view_was_made(open_host, mode):
    arena = open_host(mode=mode)
    x = arena.zeros(4)
    view = x.numpy()  # view
    arena.reset()
    view[0] = 1
    with pytest.raises(ac.CorruptionError) as caught:
        arena.check()
    assert tag(caught.value.findings[0].viewed) == "view"


def test_a_bug_that_every_step_repeats_is_one_finding(arena):
    for _ in range(5):
        with arena.step():
            x = arena.zeros(4)
        with pytest.raises(ac.UseAfterFreeError):
            raw_view(arena, x)
    assert len(arena.findings()) == 1


def test_threads_and_tasks_get_their_own_lines(shared_broker, mode):
    async def main():
        arena = await ac.aio.connect(shared_broker("host").socket, mode=mode, debug=True)
        x = await arena.zeros(4)  # task
        made = []
        thread = threading.Thread(target=lambda: made.append(arena.blocking.zeros(4)))  # thread
        thread.start()
        thread.join()
        told = [arena.blocking.explain(each) for each in (x, *made)]
        await arena.close()
        return told

    assert [tag(each.allocated) for each in asyncio.run(main())] == ["task", "thread"]


def test_out_of_memory_names_the_request_the_limit_and_the_top_call_sites(open_arena):
    arena = open_arena(debug=True, quota="16MiB")
    big = arena.alloc(7 * MIB)
    small = [arena.alloc(MIB) for _ in range(3)]
    with pytest.raises(ac.OutOfMemoryError) as caught:
        arena.alloc(8 * MIB)
    error = caught.value
    assert (error.requested, error.limit, error.over_quota) == (8 * MIB, 16 * MIB, True)
    assert 10 * MIB <= error.used <= 16 * MIB
    assert 0 < error.largest_free < 8 * MIB
    sites = [str(arena.explain(each).allocated[0]) for each in (big, small[0])]
    assert error.holders == ((sites[0], 7 * MIB), (sites[1], 3 * MIB))
    assert f"{sites[0]} 7 MiB" in str(error)
