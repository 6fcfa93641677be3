"""Real brokers in child processes, each on a socket of its own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc

import arena_client as ac
from arena_client.transport.forks import gate
from arena_proto import addresses, arena_pb2, arena_pb2_grpc
from arena_proto.addresses import GRPC_OPTIONS


def eventually(condition, timeout=20.0):
    """Poll until ``condition()`` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.01)
    return value


class Broker:
    """``Broker("--capacity=64MiB")`` runs on the host unless a flag names another device."""

    def __init__(self, *flags, env=None):
        # pytest's own temporary paths are too long for a socket.
        self.directory = Path(tempfile.mkdtemp(prefix="arena-test-", dir="/tmp"))
        self.socket = self.directory / "broker.sock"
        self.env = dict(os.environ if env is None else env)
        self.flags = ["--device=host", "--capacity=2GiB", "--drain=0", *flags]
        self.process = self._channel = None
        self._log = self.directory / "log"
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def start(self):
        """Start it, or start it again after ``kill``."""
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", "arena_broker", f"--socket={self.socket}", *self.flags]
            self.process = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)
        eventually(lambda: "serving" in self.log or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log

    def kill(self, number=signal.SIGKILL):
        self._close_channel()
        self.process.send_signal(number)
        return self.process.wait(60)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def channel(self):
        if not self._channel:
            self._channel = grpc.insecure_channel(addresses.grpc_target(self.socket), GRPC_OPTIONS)
        return self._channel

    @property
    def stub(self):
        return arena_pb2_grpc.ArenaServiceStub(self.channel)

    def status(self):
        with gate:
            return self.stub.GetStatus(arena_pb2.GetStatusRequest(), timeout=30)

    def connect(self, **options):
        """Open an arena, with a timeout that a busy test machine will not reach."""
        return ac.connect(self.socket, **{"timeout": 60, **options})

    def _close_channel(self):
        if self._channel:
            self._channel.close()
            self._channel = None

    def close(self):
        if self.process:
            self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
