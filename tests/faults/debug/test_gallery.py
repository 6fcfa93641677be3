"""Runs examples/gallery three ways. The table in its README is what is expected."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
GALLERY = ROOT / "examples" / "gallery"
PAGE = (GALLERY / "README.md").read_text()
ROW = r"^\| \[(\w+)\]\(\1\.py\) \|[^|]+\| ([^|]+) \| ([^|]+) \|$"
TABLE = {name: (on, off) for name, on, off in re.findall(ROW, PAGE, re.MULTILINE)}
ROLES = "allocated|reclaimed|used|noticed|asked"
HEADLINE = r"^(?:[\w.]+Error: )?([a-z-]+): "


@pytest.fixture(scope="module")
def run(shared_broker):
    environment = os.environ | {
        "ARENA_BROKER_SOCKET": str(shared_broker("host").socket),
        "OPENBLAS_NUM_THREADS": "1",
    }

    def run_one(program, debug):
        launcher = [] if "arena_client" in program.read_text() else ["-m", "arena_cli", "run"]
        return subprocess.run(
            [sys.executable, *launcher, str(program)],
            env=environment | {"ARENA_BROKER_DEBUG": str(int(debug))},
            capture_output=True,
            text=True,
            timeout=170,
        )

    return run_one


def marked_places(program):
    """Return what the program's own comments say that a report must name."""
    return {
        (role, str(program), number)
        for number, line in enumerate(program.read_text().splitlines(), 1)
        for role in re.findall(ROLES, line.partition("  # ")[2])
    }


def reported_places(done):
    found = re.findall(rf"^ +({ROLES}) at (.+):(\d+) in ", done.stderr, re.MULTILINE)
    return {(role, file, int(line)) for role, file, line in found}


def headlines(done):
    return set(re.findall(HEADLINE, done.stderr, re.MULTILINE))


def test_the_table_has_every_program_and_counts_them():
    for folder in (GALLERY, GALLERY / "fixed"):
        assert {path.stem for path in folder.glob("*.py")} == set(TABLE)
    caught = sum(on != "missed" for on, _ in TABLE.values())
    assert f"{len(TABLE)} programs" in PAGE
    assert f"names the lines in {caught} and misses {len(TABLE) - caught}" in PAGE


@pytest.mark.parametrize("name", TABLE)
def test_the_bug_its_twin_and_the_bug_with_debug_off(run, name):
    program, (on, off) = GALLERY / f"{name}.py", TABLE[name]
    ways = [(program, True), (GALLERY / "fixed" / program.name, True), (program, False)]
    with ThreadPoolExecutor() as pool:
        bug, twin, unchecked = pool.map(lambda way: run(*way), ways)

    assert (twin.returncode, headlines(twin)) == (0, set()), twin.stderr

    assert reported_places(bug) == marked_places(program), bug.stderr
    if on == "missed":
        assert (bug.returncode, headlines(bug)) == (0, set()), bug.stderr
        assert bug.stdout != twin.stdout
    else:
        assert headlines(bug) == set(re.findall(r"`([a-z-]+)`", on)), bug.stderr
        assert reported_places(bug)
        assert (bug.returncode == 0) == ("warning" in on)

    if unchecked.returncode:
        assert "UseAfterFreeError" in unchecked.stderr
        outcome = "`UseAfterFreeError`"
    else:
        outcome = "right result" if unchecked.stdout == twin.stdout else "wrong result"
    assert (outcome, reported_places(unchecked)) == (off, set())


def test_the_reports_in_the_manual_are_the_real_ones(run):
    manual = (ROOT / "docs" / "debugging.md").read_text()
    shown = re.findall(r"```text\n(.*?)```", manual, re.DOTALL)
    assert shown
    for report in shown:
        name = re.search(r" at (\w+\.py):", report)[1]
        real = run(GALLERY / name, debug=True).stderr
        real = re.sub(rf"  # ({ROLES}).*", "", real.replace(f"{GALLERY}/", ""))
        assert " ".join(report.split()) in " ".join(real.split())
