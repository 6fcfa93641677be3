"""Deals the faults and checks the promises. The seed fixes the faults, though not the timing."""

import contextlib
import faulthandler
import os
import random
import signal
import time
from collections import Counter
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  # so that no worker has to import it

from arena_core.sizes import MIB, format_size
from tests.faults.soak import census, worker
from tests.support.brokers import Broker

_HANG_SECONDS = 60.0
_SETTLE_SECONDS = 90.0  # gRPC keeps a spare thread for a while
_MIB_PER_CLIENT = 4  # less than they would like, so that the budget is always short


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    clients: int = 32
    faults: int = 500
    broker_kills: int = 10
    pause: float = 0.25  # the mean time between faults


@dataclass
class Slot:
    pid: int
    turns: int
    moved: float  # when it last finished a turn, or could not be expected to
    wake: float | None = None  # when it is to be continued


class Run:
    def __init__(self, plan):
        self.plan, self.random = plan, random.Random(plan.seed)
        self.capacity = (plan.clients * _MIB_PER_CLIENT + 8) * MIB
        self.board = worker.new_board(plan.clients)
        self.slots = {}
        self.dealt = Counter()
        self.peak = self.samples = 0
        self.broker = Broker(f"--capacity={self.capacity}", "--trim-wait=0.2")

    def __enter__(self):
        faulthandler.enable()  # workers inherit both
        faulthandler.register(signal.SIGUSR1)
        return self

    def __exit__(self, *_):
        for slot in self.slots.values():
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(slot.pid, signal.SIGKILL)
                os.waitpid(slot.pid, 0)
        self.broker.close()

    def execute(self):
        plan, began = self.plan, time.monotonic()
        before = self._footprint_at_rest()
        for number in range(plan.clients):
            self._start(number)
        # The last broker must live through faults too, since it is the one that is measured.
        kills = self.random.sample(range(plan.faults * 4 // 5), plan.broker_kills)
        for number in range(plan.faults):
            self._watch(self.random.uniform(0, 2 * plan.pause))
            self._harm_a_client()
            if number in kills:
                self._replace_the_broker()
        self._finish_workers()
        after = self._await_rest(before)
        counts = {name: int(self.board[name].sum()) for name in worker.COUNTS}
        assert all(counts[name] for name in ("steps", "publishes", "attaches")), counts
        checked = format_size(counts.pop("bytes"))
        return {
            "seed": plan.seed,
            "seconds": round(time.monotonic() - began),
            "clients": plan.clients,
            **self.dealt,
            **{name.replace("_", " "): count for name, count in counts.items()},
            "bytes checked": checked,
            "most held": (
                f"{format_size(self.peak)} of {format_size(self.capacity)}, "
                f"in {self.samples} samples"
            ),
            "broker at the start": before,
            "broker at the end": after,
        }

    # Faults.

    def _start(self, number):
        row = self.board[number]
        row["busy"] = 0
        pid = worker.fork(self.broker.socket, row, self.random.getrandbits(64))
        self.slots[number] = Slot(pid, int(row["turns"]), time.monotonic())

    def _harm_a_client(self):
        order = self.random.sample(sorted(self.slots), len(self.slots))
        kill, seconds = self.random.random() < 0.6, self.random.uniform(0, 2 * worker.TIMEOUT)
        # One that is in the middle of something, if any is.
        number = max(order, key=lambda n: self.board[n]["busy"] and not self.slots[n].wake)
        slot = self.slots[number]
        self.dealt["client kills" if kill else "client stops"] += 1
        self.dealt["faults that hit a client in mid-turn"] += int(self.board[number]["busy"])
        if kill:
            os.kill(slot.pid, signal.SIGKILL)
            self._reap(number, -signal.SIGKILL)
            self._start(number)
        else:
            os.kill(slot.pid, signal.SIGSTOP)
            slot.wake = time.monotonic() + seconds

    def _replace_the_broker(self):
        self._check_broker()
        self.broker.kill()
        self.dealt["broker kills"] += 1
        self._watch(self.random.uniform(0, 10 * self.plan.pause), broker_alive=False)
        self.broker.start()
        self._check_memory(self.broker.process.pid)  # before every survivor has reconnected

    # Promises.

    def _watch(self, seconds, broker_alive=True):
        end = time.monotonic() + seconds
        while True:
            self._check_workers()
            self._check_memory(self.broker.process.pid if broker_alive else None)
            if (left := end - time.monotonic()) <= 0.2:
                time.sleep(max(left, 0))
                return
            time.sleep(0.2)

    def _check_workers(self):
        now = time.monotonic()
        for number, slot in self.slots.items():
            ended = os.waitid(os.P_PID, slot.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            assert not ended, f"client {number} failed: {ended}"
            turns = int(self.board[number]["turns"])
            if slot.wake or turns != slot.turns:
                slot.turns, slot.moved = turns, now
            if slot.wake and slot.wake <= now:
                os.kill(slot.pid, signal.SIGCONT)
                slot.wake = None
            if now - slot.moved > _HANG_SECONDS:
                self._hung(number)

    def _hung(self, number):
        os.kill(self.slots[number].pid, signal.SIGUSR1)
        time.sleep(1)
        raise AssertionError(f"client {number} hangs where its stacks above show")

    def _check_memory(self, broker):
        def counted():
            return self.broker.status().reserved_bytes if broker else self.capacity

        clients = [slot.pid for slot in self.slots.values()]
        held, admitted = census.held_during(broker, clients, counted)
        self.peak, self.samples = max(self.peak, held), self.samples + 1
        assert held <= admitted <= self.capacity, (
            f"{held} bytes are held, and the broker counts {admitted} of {self.capacity}"
        )

    def _check_broker(self):
        log = self.broker.log
        assert self.broker.process.poll() is None, f"the broker died\n{log}"
        assert "Traceback" not in log, log

    def _reap(self, number, expected):
        deadline = time.monotonic() + _HANG_SECONDS
        while not (done := os.waitpid(self.slots[number].pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                self._hung(number)
            time.sleep(0.005)
        del self.slots[number]
        status = os.waitstatus_to_exitcode(done[1])
        assert status == expected, f"client {number} ended with status {status}"

    def _finish_workers(self):
        for slot in self.slots.values():
            os.kill(slot.pid, signal.SIGCONT)
            os.kill(slot.pid, signal.SIGTERM)
        for number in list(self.slots):
            self._reap(number, 0)

    def _footprint_at_rest(self):
        """Remove every name, and measure the broker once it has seen this last client leave."""
        with self.broker.connect() as arena:
            for name in worker.NAMES:
                with contextlib.suppress(KeyError):
                    arena.unpublish(name)
        readings = []
        while len(readings) < 3 or readings[-1] != readings[-3]:
            readings.append(self._footprint())
            time.sleep(0.1)
        return readings[-1]

    def _footprint(self):
        status = self.broker.status()
        return {
            "clients": len(status.clients),
            "reserved bytes": status.reserved_bytes,
            "holdings files": len(list(self.broker.directory.glob("*.held/*"))),
            **census.footprint(self.broker.process.pid),
        }

    def _await_rest(self, before):
        deadline, after = time.monotonic() + _SETTLE_SECONDS, self._footprint_at_rest()
        while any(after[name] > figure for name, figure in before.items()):
            assert time.monotonic() < deadline, f"the broker began at {before}, and is at {after}"
            time.sleep(0.2)
            after = self._footprint()
        self._check_broker()
        return after
