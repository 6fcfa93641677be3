"""The real broker, forked from a process that has imported it, so that a restart is quick."""

import os
import sys

from tests.faults.soak.nursery import STOPPED, Nursery
from tests.support.brokers import Broker, eventually


def _prepare():
    from arena_broker.daemon.main import main

    def serve(log, arguments):
        with open(log, "ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        main(arguments)

    return serve


class _Process:
    """As much of ``Popen`` as ``Broker`` uses."""

    def __init__(self, nursery, *arguments):
        self._nursery, self._status = nursery, None
        self.pid = nursery.start(*arguments)

    def poll(self):
        if self._status is None:
            self._status = next((s for _, s in self._nursery.news() if s != STOPPED), None)
        return self._status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        eventually(lambda: self.poll() is not None, timeout)
        return self._status


class ForkedBroker(Broker):
    """Make it before this process uses gRPC."""

    def __init__(self, *flags):
        self._nursery = Nursery(_prepare)
        super().__init__(*flags)

    def start(self):
        self._log.write_bytes(b"")
        self.process = _Process(self._nursery, self._log, [f"--socket={self.socket}", *self.flags])
        eventually(lambda: "serving" in self.log or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log

    def close(self):
        super().close()
        self._nursery.close()
