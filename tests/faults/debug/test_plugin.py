"""The pytest plugin, in a project of its own. One run holds many cases, to start few brokers."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

SUITE = """
import numpy as np
import pytest

import arena_client as ac


def overrun(arena):
    x = arena.zeros(10)  # the block
    np.lib.stride_tricks.as_strided(x.numpy(), (11,))[10] = 1
    return x


def stale(arena):
    with arena.step():
        return arena.zeros(4)


def leak(arena):
    held = []
    for _ in range(10):
        with arena.step():
            held.append(arena.zeros(64, persistent=True))
    return held


def test_clean(arena):
    assert arena.stats().allocations == 0
    assert arena.zeros(4).read().sum() == 0


def test_overrun(arena):
    overrun(arena)


def test_fresh_after_a_failure(arena):
    assert arena.stats().allocations == 0


def test_leak(arena):
    leak(arena)


@pytest.mark.arena_allow("leak")
def test_allowed_leak(arena):
    leak(arena)


@pytest.mark.arena_allow("leak")
def test_overrun_is_not_a_leak(arena):
    overrun(arena)


@pytest.mark.arena_allow("leek")
def test_misspelt(arena):
    pass


def test_expected(arena):
    x = stale(arena)
    with pytest.raises(ac.UseAfterFreeError):
        x.read()
    pytest.raises(ac.ArenaError, x.fill, 0)
    with pytest.raises(RuntimeError):
        try:
            x.pin()
        except ac.ArenaError as error:
            raise RuntimeError from error
    if arena.debug:
        with pytest.raises(ac.CorruptionError):
            overrun(arena)
            arena.reset()


def test_swallowed(arena):
    with pytest.raises(ac.UseAfterFreeError):
        stale(arena).fill(0)
    try:
        stale(arena).read()
    except Exception:
        pass


def test_fails_anyway(arena):
    overrun(arena)
    assert 1 == 2


def test_closes_it(arena):
    arena.close()


@pytest.fixture
def careless(arena):
    yield
    overrun(arena)


def test_teardown(careless):
    pass


def test_own_arena(arena, pytestconfig):
    with ac.connect(arena.address) as own:
        assert own.debug == arena.debug == pytestconfig.getoption("--arena-debug")
"""


def run_suite(folder, *flags, source=SUITE):
    """Return the text of each failure and error by test, and all that pytest printed."""
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --strict-markers\n")
    (folder / "test_project.py").write_text(source)
    others = ["-pno:hypothesispytest", "-pno:xdist", "-pno:asyncio"]
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", *others, *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170)
    cases = list(ElementTree.parse(folder / "out.xml").iter("testcase"))
    assert len(cases) >= source.count("def test_"), done.stdout
    problems = {}
    for case in cases:
        for each in case:
            name = case.get("name").removeprefix("test_")
            problems[name] = problems.get(name, "") + f"{each.tag}: {each.text}"
    assert done.returncode == bool(problems), done.stdout
    return problems, done.stdout


@pytest.fixture(scope="module")
def debug_run(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("project"), "--arena-debug", "--arena-device=host")


def test_a_finding_fails_its_test_and_no_other(debug_run):
    problems, output = debug_run
    assert {name: text.split(":")[0] for name, text in problems.items()} == {
        "overrun": "failure",
        "leak": "failure",
        "overrun_is_not_a_leak": "failure",
        "swallowed": "failure",
        "fails_anyway": "failure",
        "teardown": "error",
        "misspelt": "error",
    }, output
    assert problems["overrun"].count("overrun: an array") == 1
    assert "test_project.py:9 in overrun\n      x = arena.zeros(10)" in problems["overrun"]
    assert "overrun: an array" in problems["teardown"]
    assert "256 B a step" in problems["leak"]
    assert "read() of" in problems["swallowed"] and "fill() of" not in problems["swallowed"]
    assert "leek" in problems["misspelt"]
    assert "assert 1 == 2" in problems["fails_anyway"]
    assert "overrun: an array" in output.partition("arena findings")[2].partition("\n___")[0]


def test_without_the_flag_the_fixture_is_a_plain_arena(tmp_path):
    problems, output = run_suite(tmp_path, "--arena-device=host")
    assert set(problems) == {"fails_anyway", "misspelt"}, output


def test_a_suite_that_does_not_use_it_pays_for_no_thread_or_framework(tmp_path):
    source = """
import sys, threading

def test_quiet():
    assert not {"numpy", "torch", "cuda.bindings"} & set(sys.modules)
    assert threading.active_count() == 1
"""
    assert run_suite(tmp_path, "--arena-debug", source=source)[0] == {}
