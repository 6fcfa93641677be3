"""Starts the workers, and accounts for every one of them from its start to its end."""

import contextlib
import faulthandler
import os
import signal
import sysconfig
import time
from collections import Counter
from dataclasses import dataclass

import grpc._channel  # noqa: F401  # so that no worker has to import these
import ml_dtypes  # noqa: F401

from tests.faults.soak import board, worker
from tests.faults.soak.nursery import STOPPED, Nursery

HANG_SECONDS = 60.0


@dataclass(frozen=True)
class Role:
    name: str  # of the worker's class
    states: tuple[str, ...]
    torch: bool = False
    spared: bool = False  # never killed, so that its data has to last through the whole run


_SHARER, _TAKER = Role("Sharer", worker.Sharer.STATES), Role("Taker", worker.Taker.STATES)
ROLES = [
    *[_SHARER] * 3,
    *[Role("Pauser", worker.Pauser.STATES)] * 5,
    *[_TAKER] * 4,
    Role("Pauser", worker.Pauser.STATES, spared=True),
    Role("Taker", worker.Taker.STATES, spared=True),
    Role("Trainer", worker.Taker.STATES, torch=True),
    Role("Generator", (board.WAITING,), torch=True),
]


@dataclass(eq=False)
class Slot:
    number: int
    role: Role
    row: object
    bell: int  # an eventfd that ends the worker's rest
    pid: int = 0
    rounds: int = 0
    moved: float = 0.0  # when it last finished a round, or could not be expected to
    wake: float | None = None  # when it is to be continued
    killed: bool = False

    def __str__(self):
        return f"worker {self.pid}, a {self.role.name} last seen {self.state},"

    @property
    def state(self):
        return board.STATES[self.row["state"]]

    def ring(self):
        os.eventfd_write(self.bell, 1)

    @property
    def takes_turns(self):
        return board.QUEUED in self.role.states


class Crew:
    """Make it before this process uses gRPC, since it forks."""

    def __init__(self, random, roles=ROLES):
        self.board = board.new_board(len(roles))
        self.slots = [Slot(n, role, self.board[n], os.eventfd(0)) for n, role in enumerate(roles)]
        self.counts = Counter(started=0, killed=0, finished=0)
        self._random, self._address = random, None
        self._living = {}
        self._nurseries = [Nursery(self._prepare_plain)]
        if any(role.torch for role in roles):
            self._nurseries.append(Nursery(self._prepare_torch))

    def _prepare_plain(self, module=worker):
        sysconfig.get_paths()  # it keeps the answer, which every arena asks for
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)

        def work(address, number, seed):
            slot = self.slots[number]
            getattr(module, slot.role.name)(address, slot.row, slot.bell, seed).run()

        return work

    def _prepare_torch(self):
        from tests.faults.soak import learners

        learners.expected()
        return self._prepare_plain(learners)

    def close(self):
        for nursery in self._nurseries:
            nursery.close()

    @property
    def pids(self):
        return list(self._living)

    def start(self, address):
        self._address = address
        for slot in reversed(self.slots):  # the others need not work while PyTorch is imported
            self._start(slot)

    def _start(self, slot):
        slot.row["trap"], slot.row["state"] = board.NO_TRAP, 0
        nursery = self._nurseries[slot.role.torch]
        slot.pid = nursery.start(self._address, slot.number, self._random.getrandbits(64))
        slot.moved, slot.killed = time.monotonic(), False
        self._living[slot.pid] = slot
        self.counts["started"] += 1

    def kill(self, slot):
        os.kill(slot.pid, signal.SIGKILL)
        slot.killed = True

    def attend(self):
        """Replace the killed, wake the stopped, and return those that their traps have frozen."""
        frozen, now = [], time.monotonic()
        for pid, change in [each for nursery in self._nurseries for each in nursery.news()]:
            slot = self._living[pid]
            if change == STOPPED:
                assert slot.row["trap"] != board.NO_TRAP, f"{slot} stopped with no trap set"
                frozen.append(slot)
            else:
                self._ended(slot, change)
        for slot in self._living.values():
            if slot.wake or slot.row["rounds"] != slot.rounds:
                slot.rounds, slot.moved = int(slot.row["rounds"]), now
            if slot.wake and slot.wake <= now:
                os.kill(slot.pid, signal.SIGCONT)
                slot.wake = None
            if now - slot.moved > HANG_SECONDS:
                self.fail(slot, "hangs")
        return frozen

    def _ended(self, slot, status):
        del self._living[slot.pid]
        if slot.killed and status == -signal.SIGKILL:
            self.counts["killed"] += 1
            self.counts["killed with PyTorch"] += slot.role.torch
            self._start(slot)
        else:
            asked = status == 0 and slot.row["finished"]
            assert asked, f"{slot} ended unasked, with status {status}"
            self.counts["finished"] += 1

    def fail(self, slot, what):
        with contextlib.suppress(ProcessLookupError):
            os.kill(slot.pid, signal.SIGUSR1)
        time.sleep(1)
        raise AssertionError(f"{slot} {what}; its stacks are above")

    def finish(self):
        """Have each worker check its data and leave, and balance the account."""
        self.board["leave"] = 1
        for slot in self.slots:
            slot.ring()
        while self._living:
            self.attend()
            time.sleep(0.02)
        assert not any(nursery.children() for nursery in self._nurseries)
        counts = self.counts
        assert counts["finished"] == len(self.slots), counts
        assert counts["started"] == counts["killed"] + counts["finished"], counts
