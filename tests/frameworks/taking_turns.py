"""Two unchanged PyTorch scripts under ``run --turns``, on either device."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from arena_cli.brokers import status_of
from arena_cli.main import main
from arena_core.sizes import GIB
from benchmarks.turns import broker, peak_of, trainers
from tests.support.brokers import eventually


def train_alone_and_in_turns(device, batch):
    """Return the losses of a job that is alone and is paused once, and of two that take turns."""
    with broker(GIB, 0, device) as address, trainers(address, batch, ["--name=j"]) as (job,):
        job.begin(3, last=False)
        losses = job.read()
        in_turns = _train_in_turns(device, batch, peak_of(address) * 3 // 2)
        assert main(["pause", "j", f"--socket={address}"]) == 0
        job.begin(max(10, *map(len, in_turns)))
        eventually(lambda: _status(address).clients[0].paused, 60)
        assert _status(address).reserved_bytes == 0
        assert main(["resume", "j", f"--socket={address}"]) == 0
        return losses + job.read(), in_turns


def _status(address):
    return status_of(Path(address), 60)


def _train_in_turns(device, batch, capacity):
    """Both train, slowly, until each has given way and come back."""

    def train(job):
        losses = []
        try:
            while _status(address).totals.turns < 4:
                job.begin(1, last=False)
                losses += job.read()
                time.sleep(0.2)
        finally:
            job.process.stdin.close()
        assert job.process.wait(60) == 0 and "is waiting for its turn" in job.stderr, job.stderr
        return losses

    ways = ["--turns", "--turn-wait=120"], ["--turns=swap", "--turn-wait=120"]
    with broker(capacity, 0, device) as address, trainers(address, batch, *ways) as jobs:
        with ThreadPoolExecutor() as pool:
            in_turns = list(pool.map(train, jobs))
        assert _status(address).totals.deadlocks == 0
    return in_turns
