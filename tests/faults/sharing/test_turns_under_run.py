"""``run --turns`` on programs without PyTorch, and on replays of a PyTorch trace."""

import os

import pytest

from benchmarks.turns import replay_twice
from tests.faults.sharing.conftest import on_host
from tests.support.programs import output, run

pytestmark = on_host

# Its children would wait for ever if they queued behind it, since it waits for them.
PARENT = """
import multiprocessing, subprocess, sys
import numpy as np

def work():
    return np.ones(1 << 20).sum()

if __name__ == "__main__":
    kept = np.ones(1 << 20)
    if not sys.argv[1:]:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(work))
"""


@pytest.mark.parametrize(("capacity", "swap"), [(926, False), (668, True)], ids=["idle", "swap"])
def test_two_replays_of_gpt2_fit_in_less_than_their_two_peaks(start_broker, capacity, swap):
    broker = start_broker(f"--capacity={capacity}MiB", "--turn-seconds=0")
    assert replay_twice(str(broker.socket), 100, swap=swap) >= 2
    assert broker.status().totals.deadlocks == 0


def test_a_job_raises_at_its_timeout_and_its_children_never_queue(small, connect, tmp_path):
    (script := tmp_path / "parent.py").write_text(PARENT)
    command = f"--socket={small.socket}", "--turns", "--turn-wait=0.2", "--debug", script
    with small.connect(name="holder") as holder, holder.turn():
        done = run(*command)
    assert done.returncode == 1 and "MemoryError" in done.stderr
    assert "'parent.py' waited 0.2 s for its turn" in done.stderr and "holder" in done.stderr
    done = run(*command)
    assert output(done) == "1048576.0\n" and "the whole program ran in one turn" in done.stderr


def test_options_that_cannot_work_are_refused_before_the_program_starts(backend):
    for flags, environment, words in [
        (["--turns"], {"WORLD_SIZE": "2"}, "WORLD_SIZE is 2"),
        (["--turn-wait=5"], {}, "--turn-wait needs --turns"),
    ]:
        done = run(*flags, "-m", "this", env={**os.environ, **environment})
        assert done.returncode and words in done.stderr and not done.stdout
