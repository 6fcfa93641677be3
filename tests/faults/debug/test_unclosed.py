"""Findings in arenas that a program opens itself, and may never close."""

import json
import textwrap

import pytest

from tests.support.programs import python, run

STALE_WRITE = """
    import sys
    import arena_client as ac

    def main():
        arena = ac.connect(sys.argv[1], mode=sys.argv[2], timeout=60, debug={debug})
        with arena.step():
            view = arena.zeros(8).numpy()
        view[:] = 1
        return arena

    {ending}
"""


@pytest.fixture
def program(tmp_path, shared_broker):
    def write(text, mode="lease"):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        return tmp_path / "train.py", shared_broker("host").socket, mode

    return write


@pytest.mark.parametrize("ending", ["kept = main()", "main()"])
def test_an_arena_that_is_never_closed_has_a_last_check(program, mode, ending):
    done = python(*program(STALE_WRITE.format(debug=True, ending=ending), mode))
    assert done.stderr.count("stale-write: a block of 32 bytes") == 1, done.stderr


def test_run_debug_reaches_the_programs_own_arena(program, mode, tmp_path):
    command = program(STALE_WRITE.format(debug=None, ending="main()"), mode)
    done = run("--findings", tmp_path / "found.json", *command)
    assert done.returncode == 3
    assert done.stderr.count("stale-write: a block of 32 bytes") == 1, done.stderr
    (finding,) = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert finding["allocated"][0]["line"] == 8
    assert run(*command).returncode == 0


def test_run_records_the_programs_own_arena_and_counts_its_leak(program, tmp_path):
    text = """
        import sys
        import numpy as np
        import arena_client as ac

        history = []
        with ac.connect(sys.argv[1], timeout=60) as arena, arena.use("numpy"):
            for _ in range(20):
                with arena.step():
                    history.append(np.ones(1000))
    """
    done = run("--debug", "--record", tmp_path / "job.csv", *program(text))
    assert done.returncode == 3
    assert done.stderr.count("leak: one call site") == 1, done.stderr
    assert " KiB on host, at " in done.stderr.partition("top call sites")[2]
    assert (tmp_path / "job.csv").read_text().count("\nstep,") == 20
    assert "\nstep," not in (tmp_path / "job-host.csv").read_text()
