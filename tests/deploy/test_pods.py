"""Each manifest's own command lines, variables and probes, on the host device."""

import contextlib
import os
import signal
import socket
import struct
import urllib.request

import pytest

from arena_client.transport.channel import open_link
from arena_proto import addresses
from tests.deploy.pods import WITH_A_BROKER, Pod, command_of
from tests.support.brokers import eventually

pytestmark = pytest.mark.usefixtures("loopback_only")

JOB = """
import arena_client as ac
with ac.connect() as arena:
    weights = arena.from_array([1.0, 2.0], persistent=True)
    print("training", flush=True)
    input()
    arena.zeros(64 << 20, "uint8")  # more than it holds, so this needs a broker
    print(weights.read().tolist(), flush=True)
    input()
"""


def kill_broker(pod):
    """Kill the process that listens on the pod's socket, and wait until it has gone."""
    path = addresses.socket_path(pod.env(pod.broker)["ARENA_BROKER_SOCKET"])
    with open_link(path, 60) as link:
        pid, _, _ = struct.unpack("3i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    assert pid > 0
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))


@pytest.mark.parametrize("manifest", WITH_A_BROKER)
def test_the_broker_answers_its_probes_and_the_job_rides_out_its_death(manifest, short_path):
    pod = Pod(manifest, short_path)
    together = pod.broker is pod.job
    expected = ["livenessProbe"] + ["readinessProbe", "startupProbe"] * ("dgx" not in manifest)
    assert pod.probes() == dict.fromkeys(expected, False)

    with contextlib.ExitStack() as stack:
        wrapper = pod.job["command"] if together else []
        job = stack.enter_context(pod.start(pod.job, [*wrapper, "python", "-c", JOB]))
        if not together:  # the job came first, and must wait
            stack.enter_context(pod.start(pod.broker))
        assert job.stdout.readline() == "training\n"
        assert pod.probes() == dict.fromkeys(expected, True)
        for port in pod.broker.get("ports", []):
            url = f"http://127.0.0.1:{port['containerPort']}/metrics"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                assert b'arena_broker_clients{state="open"} 1' in reply.read()

        kill_broker(pod)
        print(file=job.stdin, flush=True)
        if not together:
            assert pod.probes() == dict.fromkeys(expected, False)
            stack.enter_context(pod.start(pod.broker))
        assert job.stdout.readline() == "[1.0, 2.0]\n"
        assert pod.probes() == dict.fromkeys(expected, True)
        print(file=job.stdin, flush=True)
        assert job.wait(60) == 0


@pytest.mark.parametrize("manifest", [each for each in WITH_A_BROKER if "executor" not in each])
def test_the_manifests_own_training_command_finishes(manifest, short_path):
    pod = Pod(manifest, short_path)
    assert command_of(pod.job)[-1].endswith("train.py")
    sidecar = contextlib.nullcontext() if pod.broker is pod.job else pod.start(pod.broker)
    with sidecar, pod.start(pod.job) as job:
        report = job.stdout.readline()
        assert job.wait(60) == 0
    assert report.startswith("trained for 100 steps on host")
    assert float(report.split()[-1]) < 1e-9
