"""SIGTERM, a failed device, and the log."""

import json
import logging
import os
import signal
import subprocess
import sys

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from arena_broker.logs import BackgroundHandler
from arena_broker.messages import SERVICE
from arena_cli import health
from tests import standin
from tests.support.brokers import Broker, eventually
from tests.support.peers import MIB, PATIENCE, Peer, get, refused


def serving(broker):
    stub = health_pb2_grpc.HealthStub(broker.channel)
    replies = [
        stub.Check(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE).status
        for name in ("", SERVICE.full_name)
    ]
    return health_pb2.HealthCheckResponse.SERVING in replies


def test_sigterm_lets_open_arenas_finish_and_admits_nobody(capsys):
    with Broker("--drain=600", "--metrics=127.0.0.1:0") as broker:
        with Peer(broker) as job:
            assert serving(broker)
            broker.process.terminate()
            eventually(lambda: not serving(broker))
            assert get(broker, "/healthz") == (503, "draining\n")
            assert health.main([f"--socket={broker.socket}", f"--timeout={PATIENCE}"]) == 1
            assert "is stopping" in capsys.readouterr().err
            assert job.lease(MIB).size == MIB
            for attempt in (lambda: Peer(broker), lambda: job.publish("w")):
                with refused("UNAVAILABLE", "stopping"):
                    attempt()
        assert broker.process.wait(PATIENCE) == 0
        assert not broker.socket.exists()


def test_the_drain_is_bounded_and_the_next_broker_counts_who_outlasted_it():
    with Broker("--drain=0.2") as broker, Peer(broker) as job:
        job.fetch_files().lease(MIB)
        assert broker.kill(signal.SIGTERM) == 0
        broker.start()
        assert broker.status().reserved_bytes == MIB


def test_a_second_signal_ends_the_drain():
    with Broker("--drain=600") as broker, Peer(broker):
        broker.process.terminate()
        eventually(lambda: not serving(broker))
        assert broker.kill(signal.SIGINT) == 0


class Hurried(Broker):
    """A broker whose clock runs a hundred times too fast between checks of its device."""

    PROGRAM = (
        "import asyncio, sys; from arena_broker.daemon.main import main; "
        "sys.exit(main(sys.argv[1:], sleep=lambda seconds: asyncio.sleep(seconds / 100)))"
    )

    def start(self):
        command = [sys.executable, "-c", self.PROGRAM, f"--socket={self.socket}", *self.flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        eventually(lambda: "serving" in self.log, 120)


@pytest.mark.standin
def test_a_sticky_error_is_noticed_with_no_call_and_stops_every_grant(folder, capsys):
    env = standin.environment(fault_file=folder / "fault")
    with Hurried("--device=0", "--handles=fd", "--metrics=127.0.0.1:0", env=env) as broker:
        with Peer(broker) as leased, Peer(broker, "rpc") as hosted:
            leased.lease(MIB)
            (block,) = hosted.Alloc(sizes=[MIB]).block_ids
            (folder / "fault").touch()
            eventually(lambda: not serving(broker))
            assert get(broker, "/healthz") == (503, "failed\n")
            assert health.main([f"--socket={broker.socket}", f"--timeout={PATIENCE}"]) == 1
            assert "must be restarted" in capsys.readouterr().err
            for attempt in (lambda: Peer(broker), lambda: leased.lease(MIB)):
                with refused("UNAVAILABLE", "700"):
                    attempt()
            with refused("INTERNAL", "700"):
                list(hosted.Read(source={"block_id": block}))
        eventually(lambda: not broker.status().clients and not broker.status().reserved_bytes)
        assert broker.kill(signal.SIGTERM) == 0
        assert broker.log.count("the device has failed") == 1
        assert "Traceback" not in broker.log


def test_a_private_broker_removes_only_its_own_files(folder):
    (folder / "precious").touch()
    command = [sys.executable, "-m", "arena_broker", "--device=host", "--private"]
    subprocess.run([*command, f"--socket={folder}/b.sock"], input=b"", check=True, timeout=120)
    assert os.listdir(folder) == ["precious"]


def test_the_json_log_tells_a_clients_story(host):
    def story():
        lines = map(json.loads, host.log.split("\n")[:-1])
        return [line for line in lines if "storied" in line.get("client", "")]

    with Peer(host, name='"storied"', quota=MIB) as job:
        for _ in range(20):
            with refused("RESOURCE_EXHAUSTED"):
                job.lease(2 * MIB)
        job.publish("w")
    eventually(lambda: story() and story()[-1]["event"] == "left")
    opened, *refusals, published, _ = story()
    assert (opened["event"], opened["pid"], opened["quota"]) == ("opened", os.getpid(), MIB)
    assert 1 <= len(refusals) < 10
    assert (refusals[0]["reason"], refusals[0]["nbytes"]) == ("quota", 2 * MIB)
    assert (published["buffer"], published["level"]) == ("w", "info")


def test_a_log_that_nobody_reads_blocks_nothing():
    reader, writer = os.pipe()  # the handler's thread keeps the writer for good
    handler = BackgroundHandler(writer)
    for number in range(20_000):  # far more than the pipe and the backlog hold
        handler.handle(logging.makeLogRecord({"msg": f"{number:100}"}))
    assert os.read(reader, 101) == f"{0:100}\n".encode()
    os.close(reader)
