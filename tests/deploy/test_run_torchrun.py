"""An unedited two-rank job with DataLoader workers, under ``run --debug torchrun``."""

import json
import os
import subprocess

import pytest

from tests.deploy.processes import PATH

pytestmark = pytest.mark.usefixtures("loopback_only")

TRAIN = """\
import ctypes, os, sys, numpy as np, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

extra = 4 * ("--bugs" in sys.argv)

class Rows:
    def __len__(self): return 32
    def __getitem__(self, index):
        row = np.zeros(8, np.float32)  # the worker's bug
        ctypes.memset(row.ctypes.data, 0, row.nbytes + extra * (index == 4))
        return row + index / 32

dist.init_process_group("gloo")
rank, rows, losses = dist.get_rank(), Rows(), []
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False), num_workers=1):
    target = torch.ones(4, 1)  # rank 1's bug
    ctypes.memset(target.data_ptr() + target.nbytes, 0, extra * rank)
    optimizer.zero_grad()
    loss = (model(batch) - target).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
os.write(1, f"{rank} {losses}\\n".encode())
dist.barrier()
dist.destroy_process_group()
"""

TORCHRUN = ["torchrun", "--nproc-per-node", "2", "train.py"]


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    env = os.environ | {"PATH": PATH, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return lambda *words: subprocess.run(
        words, cwd=tmp_path, env=env, capture_output=True, text=True
    )


def line_of(comment):
    return TRAIN[: TRAIN.index(comment)].count("\n") + 1


def test_it_names_a_bug_on_rank_1_and_another_in_a_worker(launch, tmp_path):
    done = launch("arena-broker", "run", "--debug", "--findings=found.json", *TORCHRUN, "--bugs")
    assert done.returncode == 3, done.stderr
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    named = [(each["rank"], each["process"], each["allocated"][0]["line"]) for each in findings]
    assert sorted(named) == [
        (0, "DataLoader worker 0", line_of("the worker's bug")),
        (1, "train.py", line_of("rank 1's bug")),
    ]
    for rank, process, line in named:
        assert f"train.py:{line}, in rank {rank}, process" in done.stderr
        assert f"({process})" in done.stderr


def test_the_correct_job_has_the_same_losses(launch, tmp_path):
    plain = launch(*TORCHRUN)
    done = launch("arena-broker", "run", "--debug", "--record=t.csv", *TORCHRUN)
    assert (plain.returncode, done.returncode) == (0, 0), plain.stderr + done.stderr
    losses = sorted(done.stdout.splitlines())
    assert len(losses) == 2 and losses == sorted(plain.stdout.splitlines())
    assert "0 findings" in done.stderr
    assert {"t-rank0.csv", "t-rank1.csv"} <= {path.name for path in tmp_path.iterdir()}
