"""One bug is one finding, and a finding is safe to print."""

import contextlib
import ctypes
import pickle
from dataclasses import replace

import numpy as np
import pytest

import arena_client as ac
from arena_cli.traces import Recorder
from arena_client.runtime.findings_log import FindingsLog
from arena_client.tracing.reader import read_trace
from arena_core.findings import KINDS, Finding, Frame
from tests.faults.debug.support import poke, tag

HERE, THERE = (Frame("a.py", 1, "f"),), (Frame("a.py", 2, "f"),)


def test_a_bug_whose_shapes_vary_is_one_finding_and_hides_no_other(open_host):
    arena = open_host()
    for n in range(1100):
        with arena.scope(f"request {chr(97 + n % 26)}"):
            x = arena.empty((n + 1, *[2] * (n % 3)), ("float32", "int64")[n % 2])
        with pytest.raises(ac.UseAfterFreeError):
            x.read()
    y = arena.empty(3, "int8")  # second
    y.free()
    with pytest.raises(ac.UseAfterFreeError):
        y.fill(1)
    first, second = arena.findings()
    assert (first.count, second.count, tag(second.allocated)) == (1100, 1, "second")
    assert "float32[1]" in first.summary and "seen 1,100 times" in str(first)


def test_an_overrun_is_one_finding_wherever_it_is_noticed_and_one_row_of_a_trace(
    open_host, tmp_path
):
    arena = open_host()
    recorder = Recorder(arena, tmp_path / "trace.csv")
    for size in range(1, 7):
        x = arena.alloc(size * 100)
        poke(arena, x.ptr + x.nbytes + size)
        with pytest.raises(ac.CorruptionError):
            if size % 2:
                x.free()
            arena.check()
    recorder.close()
    assert [(each.kind, each.count) for each in arena.findings()] == [("overrun", 6)]
    assert len(read_trace(tmp_path / "trace.csv").findings) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_listeners_hear_of_each_bug_once(kind):
    log, heard = FindingsLog(), []
    log.listeners.append(heard.append)
    small = Finding(kind, "1 byte", 1, allocated=HERE, used=THERE)
    large = replace(small, summary="2 MiB", nbytes=2 << 20)
    other = replace(small, allocated=THERE)
    assert [log.note(each) for each in (small, large, other)] == [True, False, True]
    assert heard == [small, other]
    assert log.found == [large if kind == "leak" else replace(small, count=2), other]


def test_a_mention_is_no_finding_until_it_is_noted():
    log, heard = FindingsLog(), []
    log.listeners.append(heard.append)
    growth = Finding("leak", "slow", allocated=HERE)
    assert log.mention(growth)
    assert (log.mentions, log.found, heard) == ([growth], [], [])
    assert log.note(growth) and not log.mention(growth)
    assert (log.mentions, log.found, heard) == ([], [growth], [growth])


def test_a_freed_array_is_reported_in_the_words_of_its_user(open_host):
    arena = open_host()
    with arena.use("numpy"):
        address = np.ones(100).ctypes.data
    assert "loss of its last reference" in arena.explain(address).summary
    ctypes.memset(address, 1, 1)
    with contextlib.suppress(ac.CorruptionError):
        arena.check()
    (finding,) = arena.findings()
    assert finding.summary.startswith("an array of 800 bytes was written at offset 0 after it was")
    assert "freed by the loss of its last reference" in finding.summary
    assert pickle.loads(pickle.dumps(finding)) == finding


def test_control_characters_do_not_reach_the_terminal(open_host, tmp_path, monkeypatch):
    arena = open_host()
    path = tmp_path / "red\x1b[31m\n\udcffé.py"
    path.write_text("def make(arena):\n    return arena.alloc(8)  # \x1b]0;title\x07 \u202e\n")
    exec(compile(path.read_text(), str(path), "exec"), names := {})
    make = names["make"]
    make.__code__ = make.__code__.replace(co_name="make\x9b2J\r")
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "test_a.py::test[\x1b (1)] (call)")
    x = make(arena)
    x.free()
    with pytest.raises(ac.UseAfterFreeError):
        x.read()
    (finding,) = arena.findings()
    for text in str(finding), str(arena.explain(x)):
        assert text.replace("\n", "").isprintable()
        assert r"red\x1b[31m\n\udcffé.py:2 in make\x9b2J\r" in text
        assert r"# \x1b]0;title\x07 \u202e" in text
    assert r"during test_a.py::test[\x1b (1)]" in str(finding).splitlines()[-1]
    assert finding.allocated[0].file == str(path)
