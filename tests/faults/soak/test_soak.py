import contextlib
import subprocess
import sys

from tests.faults.soak import census
from tests.support.brokers import Broker
from tests.support.processes import Job


def test_a_short_fault_run(pytestconfig):
    plan = ["--clients=8", "--faults=30", "--broker-kills=2", "--pause=0.1"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.faults.soak", *plan],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "broker kills: 2" in done.stdout


def test_the_census_counts_a_segment_once_and_sees_it_without_a_broker():
    with Broker() as broker, contextlib.closing(Job(broker)) as job:
        job.run("arena = connect(); x = arena.alloc('8MiB')")
        for holders in [(broker.process.pid, [job.pid]), (broker.process.pid, [])]:
            assert census.held_during(*holders, list) == (8 << 20, [])
        assert census.held_during(None, [job.pid], broker.kill)[0] == 8 << 20
