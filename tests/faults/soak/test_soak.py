import contextlib
import random
import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.faults.soak import board, census
from tests.faults.soak.plan import STOP, Plan, require_every_state
from tests.support.brokers import Broker
from tests.support.processes import Job


def _python(config, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True, check=False)


def test_a_short_fault_run(pytestconfig):
    plan = ["--client-kills=40", "--client-stops=10", "--interrupts=10"]
    plan += ["--broker-kills=10", "--broker-stops=10"]
    done = _python(pytestconfig, "-m", "tests.faults.soak", *plan)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^all +40 +10 +10 +10 +10$", done.stdout, re.MULTILINE)
    assert "workers: 56 started, 40 killed, 16 finished" in done.stdout


def test_a_run_fails_if_it_has_missed_a_state():
    hits = Counter(Plan(1, 10, 10, 10, 10, 10).deck(random.Random(1)))
    require_every_state(hits)
    hits[STOP, board.RESUMING] = 0
    with pytest.raises(AssertionError, match=r"client_stops.*resuming"):
        require_every_state(hits)


def test_a_worker_that_something_else_kills_fails_the_run(pytestconfig):
    code = """
import os, random, signal
from tests.faults.soak.crew import ROLES, Crew
from tests.support.brokers import eventually

crew = Crew(random.Random(1), ROLES[:1])
crew.start("/nonexistent/broker.sock")
os.kill(crew.pids[0], signal.SIGKILL)
eventually(crew.attend)
"""
    done = _python(pytestconfig, "-c", code)
    assert "ended unasked, with status -9" in done.stderr


def test_the_census_counts_a_segment_once_and_sees_it_without_a_broker():
    with Broker() as broker, contextlib.closing(Job(broker)) as job:
        job.run("arena = connect(); x = arena.alloc('8MiB')")
        for holders in [(broker.process.pid, [job.pid]), (broker.process.pid, [])]:
            assert census.held_during(*holders, list) == (8 << 20, [])
        assert census.held_during(None, [job.pid], broker.kill)[0] == 8 << 20
