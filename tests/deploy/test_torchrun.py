"""A two-rank torchrun job, with no address given to any rank."""

import json
import sys

import pytest
import torch

from examples.cluster import torchrun_train as example
from tests.deploy.processes import run
from tests.support.node import Node

pytestmark = pytest.mark.usefixtures("loopback_only")

WHERE = """
import json, os, arena_client as ac
with ac.connect() as arena:
    report = {"rank": int(os.environ["RANK"]), "broker": arena.address, "device": arena.device}
    os.write(1, json.dumps(report).encode() + b"\\n")
"""


def torchrun(node, script, **variables):
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", script]
    env = node.env | {"GLOO_SOCKET_IFNAME": "lo", "ARENA_BROKER_TIMEOUT": "60", **variables}
    reports = map(json.loads, run(sys.executable, "-m", *launch, env=env).splitlines())
    return sorted(reports, key=lambda report: report["rank"])


def last_losses_with_no_arena():
    model = example.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(example.STEPS):
        batches = [example.make_batch(step, rank) for rank in range(2)]
        losses = torch.stack([torch.nn.functional.mse_loss(model(x), y) for x, y in batches])
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    return losses.tolist()


def test_two_ranks_train_as_plain_pytorch_does():
    with Node("host") as node:
        reports = torchrun(node, example.__file__)
    assert [each["last"] for each in reports] == pytest.approx(
        last_losses_with_no_arena(), rel=1e-4
    )
    parameters = sum(each.nbytes for each in example.make_model().parameters())
    for report in reports:
        assert report["last"] < report["first"] / 10
        assert (report["broker"], report["steps"]) == (node.sockets["host"], example.STEPS)
        assert parameters <= report["live_bytes"] < parameters + 4 * 256


def test_each_rank_finds_its_own_gpus_broker_in_swapped_order(tmp_path):
    (tmp_path / "where.py").write_text(WHERE)
    with Node(0, 1) as node:
        reports = torchrun(node, tmp_path / "where.py", CUDA_VISIBLE_DEVICES="1,0")
    found = [(each["broker"], each["device"]) for each in reports]
    assert found == [(node.sockets[1], "cuda:0"), (node.sockets[0], "cuda:1")]
