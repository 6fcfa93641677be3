"""Debug mode's checks of PyTorch's operators, on a GPU."""

from unittest import SkipTest

import torch

from arena_client.frameworks.torch import checks
from tests.frameworks.cuda.bad_reads import BUGS, CORRECT, half_written
from tests.frameworks.cuda.machine import controls, on_standin
from tests.frameworks.cuda.probing import serving
from tests.support.places import tag


def _bad_reads(arena):
    return [(each.kind, tag(each.allocated), tag(each.used)) for each in arena.findings()]


def _findings_of(programs):
    if on_standin():
        raise SkipTest("the stand-in's kernels compute nothing, so a scan finds nothing")
    found = {}
    with serving(debug=True) as arena:
        for name, program in programs.items():
            before = sum(each.count for each in arena.findings())
            with arena.use("torch"):
                program("cuda")
            found[name] = sum(each.count for each in arena.findings()) - before
        return found, set(_bad_reads(arena))


def reads_of_unwritten_memory_are_named():
    counts, named = _findings_of(BUGS)
    assert counts == dict.fromkeys(BUGS, 1)
    assert named == {("uninitialised-read", "allocated", "used")}


def unwritten_memory_that_affects_nothing_is_no_finding():
    assert _findings_of(CORRECT) == (dict.fromkeys(CORRECT, 0), set())


def a_read_of_a_dead_block_is_named():
    with serving("torch", debug=True) as arena:
        with arena.step(reclaim=True):
            stale = torch.ones(1024, device="cuda")  # allocated
        stale[512:].sum()  # used
        assert _bad_reads(arena) == [("use-after-free", "allocated", "used")]


def scans_are_queued_with_no_wait():
    def step():
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
            (half_written("cuda", dtype) + 1)[:8].sum()
        checks.install().end_step()

    with serving(debug=True) as arena:
        with arena.use("torch"):
            step()  # which also grows the arena
            torch.cuda.synchronize()
            queued = checks.install().scanner.queued
            waits = on_standin() and controls().synchronizations()
            torch.cuda.set_sync_debug_mode("error")
            step()
            torch.cuda.set_sync_debug_mode("default")
            assert checks.install().scanner.queued >= queued + 4
            if on_standin():
                assert controls().synchronizations() == waits and controls().pending()
        assert checks.install().failures == 0 and _bad_reads(arena) == []


def nothing_is_scanned_during_a_capture():
    with serving("torch", debug=True):
        buffer, graph = half_written("cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.empty_like(buffer).copy_(buffer + 1)
        graph.replay()
        assert checks.install().scanner.queued == checks.install().failures == 0
