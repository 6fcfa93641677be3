"""A node with one broker for each device, all in one directory, as systemd would run them."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import standin
from tests.support.brokers import eventually


class Node:
    """Has two stand-in GPUs. ``sockets`` maps each device served to where its broker listens."""

    def __init__(self, *devices):
        self.sockets = {}
        with contextlib.ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="arena-test-", dir="/tmp")
            self.directory = Path(stack.enter_context(folder))
            self.env = standin.environment(devices=2) | {"ARENA_BROKER_DIR": str(self.directory)}
            self.env.pop("LOCAL_RANK", None)
            self.processes = {device: self._start(device, stack) for device in devices}
            for device in devices:
                self.sockets[device] = eventually(lambda device=device: self._socket(device), 120)
            self._stack = stack.pop_all()

    def _start(self, device, stack):
        flags = [f"--device={device}", "--capacity=256MiB", "--handles=fd"]
        with (self.directory / f"{device}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "arena_broker", *flags], env=self.env, stderr=log
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    def _socket(self, device):
        log = (self.directory / f"{device}.log").read_text()
        assert self.processes[device].poll() is None, log
        return (found := re.search(r"serving .* on (\S+\.sock)", log)) and found[1]

    def uuid(self, device):
        return Path(self.sockets[device]).stem

    def run(self, code, **variables):
        """Run Python as a job on this node would, and return the finished process."""
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=self.env | variables, capture_output=True, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
