import re
import subprocess
import sys

import pytest


def run(*arguments, env=None):
    command = [sys.executable, "-m", "arena_cli", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.mark.parametrize("device", ["host", pytest.param("0", marks=pytest.mark.gpu)])
def test_demo_trains_in_flat_memory_and_shows_each_bug(device):
    done = run("demo", f"--device={device}")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout

    rows = re.findall(
        r"^ +\d+ +([\d.]+) +([\d.]+)% +(\S+ \S+) +(\S+ \S+) +(\d+)$", done.stdout, re.M
    )
    losses, accuracies, *flat = zip(*rows, strict=True)
    assert float(losses[-1]) < float(losses[0]) / 20
    assert float(accuracies[-1]) > 93
    assert [len(set(column)) for column in flat] == [1, 1, 1]
    for line in (
        "averages 1.5",
        "averages nan",
        "out of memory",
        "all 200",
        "sees 0.0",
        "sees 42.0",
    ):
        assert done.stdout.count(line) == 2, line  # once in each mode


def test_an_unknown_command_lists_the_known_ones():
    done = run("stats")
    assert done.returncode == 2
    assert "'stats' is not a command" in done.stderr
    assert "status" in done.stderr


def test_every_listed_command_has_help():
    commands = re.findall(r"^  ([a-z]+) ", run("--help").stdout.split("commands (")[1], re.M)
    assert len(commands) == 12
    for command in commands:
        done = run(command, "--help")
        assert (done.returncode, f"arena-broker {command}" in done.stdout) == (0, True), command
