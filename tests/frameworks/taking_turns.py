"""Two unchanged PyTorch scripts under ``run --turns``, on either device."""

from pathlib import Path

from arena_cli.brokers import status_of
from arena_cli.main import main
from arena_core.sizes import MIB
from benchmarks.turns import broker, peak_of, trainers
from tests.support.brokers import eventually

BATCH, STEPS = 8192, 12


def train_alone_with_a_pause(device):
    """Return the losses and the peak of a job that takes no turns."""
    with broker(512 * MIB, 0, device) as address, trainers(address, BATCH, ["--name=j"]) as (job,):
        job.begin(2, last=False)
        losses = job.read()
        assert main(["pause", "j", f"--socket={address}"]) == 0
        job.begin(STEPS - 2, last=False)
        eventually(lambda: status_of(Path(address), 60).clients[0].paused, 60)
        assert status_of(Path(address), 60).reserved_bytes == 0
        assert main(["resume", "j", f"--socket={address}"]) == 0
        return losses + job.read(), peak_of(address)


def train_in_turns(device, peak):
    """Return the losses of two jobs that do not fit together, one of each way."""
    ways = ["--turns", "--name=idle"], ["--turns=swap", "--turn-wait=120", "--name=swap"]
    with broker(peak * 3 // 2, 0, device) as address, trainers(address, BATCH, *ways) as jobs:

        def switches():
            return status_of(Path(address), 60).totals.turns

        # They train on until each has given way and come back, however fast their steps are.
        for job in jobs:
            job.begin(STEPS, last=False)
            job.begin(1 << 20)
        losses = [job.read() for job in jobs]
        eventually(lambda: switches() >= 5, 120)
        assert all(job.process.poll() is None for job in jobs), [job.stderr for job in jobs]
        assert all("is waiting for its turn" in job.stderr for job in jobs)
        assert status_of(Path(address), 60).totals.deadlocks == 0
    return losses
