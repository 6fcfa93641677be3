"""The clients of the fault run. Each checks every byte that it reads, and exits on a wrong one."""

import contextlib
import logging
import os
import random
import select
import signal
import time

import numpy as np

import arena_client as ac
from arena_client.arena import runtime_of
from arena_core.sizes import MIB
from tests.faults.soak import board

TIMEOUT = 2.0  # some stops and some gaps between brokers are longer
CAPACITY = 80 * MIB
TURN = 41 * MIB  # two turns do not fit together
NAMES = ["weights-0", "weights-1"]
POLICY = "policy"  # what the PyTorch trainer publishes
_RAMP = np.arange(1 << 20, dtype="uint32")


def pattern(key, length):
    """No two keys agree, and neither do two places, so misplaced data shows as well."""
    return _RAMP[:length] * np.uint32(2 * key + 1) + np.uint32(key)


class _ExitOnError(logging.Handler):
    def emit(self, record):
        os.write(2, f"{self.format(record)}\n".encode())
        os._exit(1)


class Worker:
    """Repeats rounds of work. ``actions`` gives the method that leads through each state."""

    rpc_share, poison_share = 0, 0.3

    def __init__(self, address, row, bell, seed):
        self.bell = bell
        self.address, self.row, self.random = address, row, random.Random(seed)
        self.trap = board.Trap(row, self.random)
        self.mode = "rpc" if self.random.random() < self.rpc_share else "lease"
        self.arena = self.attached = None
        self.held = {}  # storages and their keys
        self.exposed = False  # to Ctrl-C

    def actions(self):
        raise NotImplementedError

    def run(self):
        logging.getLogger("arena").addHandler(_ExitOnError(logging.ERROR))
        signal.signal(signal.SIGINT, self.interrupt)
        while not self.row["leave"]:
            rest = 0.02 if self.trap.state else 10  # the run decides who works, and how much
            if select.select([self.bell], [], [], rest)[0]:
                os.eventfd_read(self.bell)
            self.attempt()
            self.row["rounds"] += 1
        if self.arena:
            self.verify_held()
            self.arena.close()
        self.row["finished"] = 1

    def interrupt(self, *_):
        if self.exposed:
            self.exposed = False
            raise KeyboardInterrupt

    def attempt(self):
        try:
            try:
                self.exposed = True
                self.round()
            finally:
                self.exposed = False
        except KeyboardInterrupt:
            self.row["interrupts_caught"] += 1
        except TimeoutError:
            self.row["timeouts"] += 1
        except ac.OutOfMemoryError:
            self.row["refusals"] += 1
            time.sleep(0.05)
        except ac.BrokerUnavailableError:
            self.row["unavailable"] += 1
            time.sleep(0.1)
        if self.arena and (life := runtime_of(self.arena).life).lost:
            assert self.mode == "rpc", f"a leased arena was lost: {life.failure()}"
            self.row["rpc_arenas_lost"] += 1
            self.arena.close()
            self.arena, self.attached, self.held = None, None, {}

    def round(self):
        if not self.arena:
            poison = self.random.random() < self.poison_share
            options = {"name": type(self).__name__, "poison": poison, "timeout": TIMEOUT}
            with self.trap.during(board.WORKING):
                self.arena = ac.connect(self.address, mode=self.mode, **options)
        self.verify_held()
        if not self.held:
            self.keep()
        actions = self.actions()
        actions[self.trap.state or self.random.choice(list(actions))]()

    # Data.

    def make(self, length, **options):
        key = self.random.getrandbits(30)
        return self.arena.from_array(pattern(key, length), **options), key

    def keep(self):
        self.arena.trim()  # a small block in a large segment could keep every turn out for good
        length = self.random.randrange(1, 1 << 15)
        self.held[self.random.randrange(3)] = self.make(length, persistent=True)

    def verify(self, storage, key):
        found = storage.read()
        assert np.array_equal(found, pattern(key, len(found))), f"wrong bytes in {storage}"
        self.row["bytes"] += found.nbytes

    def verify_held(self):
        if runtime_of(self.arena).life.paused:  # a fault cut the last round short
            self.arena.resume()
        for storage, key in self.held.values():
            self.verify(storage, key)

    def step(self):
        with self.arena.step():
            lengths = [self.random.randrange(1, 1 << 16) for _ in range(self.random.randint(1, 3))]
            for storage, key in [self.make(length) for length in lengths]:
                self.verify(storage, key)
        self.row["steps"] += 1

    # Pauses and turns.

    def patience(self):
        """Most waits have no timeout, so that a lost wake-up shows as a hang."""
        return self.random.uniform(0, 0.1) if self.random.random() < 0.1 else None

    def pause(self):
        with self.trap.during(board.PAUSING):
            self.arena.pause()
        with self.trap.during(board.PAUSED):
            time.sleep(self.random.uniform(0, 0.01))
        with self.trap.during(board.RESUMING):
            self.arena.resume(self.patience())
        self.verify_held()
        self.row["pauses"] += 1

    def in_turn(self, *parts):
        def begin():
            self.row["turn_began"] = time.monotonic()
            self.row["turns"] += 1

        with contextlib.ExitStack() as queued:
            queued.enter_context(self.trap.during(board.QUEUED))
            with self.arena.turn(TURN, self.patience()):
                queued.close()
                begin()
                for part in parts:
                    part()
                    if part == self.pause:  # the pause gave the turn up, and the resume retook it
                        begin()
        if self.random.random() < 0.8:  # otherwise the listener does so, which takes longer
            runtime_of(self.arena).turns.give_up()

    # Versions.

    def follow(self, name, verify):
        """Wait for the next version, and refresh the one that is attached."""
        if self.attached is None:
            with self.trap.during(board.WAITING):
                self.attach(name)
        verify(self.attached)
        before = self.attached.version
        with self.trap.during(board.WAITING):
            verify(self.arena.attach(name, newer_than=before, timeout=0.2))
        with self.trap.during(board.REFRESHING):
            after = self.attached.refresh()
        assert after >= before, f"version {after} came after {before}"
        verify(self.attached)
        self.row["refreshes"] += after > before

    def attach(self, name):
        self.attached = self.arena.attach(name, timeout=0.2)
        self.row["attaches"] += 1


class Sharer(Worker):
    """Steps, publishes and follows versions, in either mode."""

    STATES = (board.WORKING, board.PUBLISHING, board.WAITING, board.REFRESHING)
    rpc_share = 0.2

    def actions(self):
        return dict(zip(self.STATES, [self.work, self.publish, self.read, self.read], strict=True))

    def work(self):
        actions = [self.step, self.keep, self.let_go, self.grow, self.unpublish]
        with self.trap.during(board.WORKING):
            self.random.choices(actions, [6, 2, 2, 10, 0.3])[0]()

    def grow(self):
        """Press on the budget. The segment stays, idle, until the broker asks for it."""
        if not self.arena.poison:  # filling it would take most of the run's time
            self.arena.alloc(self.random.randrange(1, CAPACITY - 10 * MIB)).free()

    def let_go(self):
        self.attached = None
        self.arena.trim()

    def publish(self, name=None):
        storage, key = self.make(30_000)
        contents = {"key": key, "host": pattern(key, 5000), "storage": storage}
        with self.trap.during(board.PUBLISHING):
            self.arena.publish(name or self.random.choice(NAMES), contents)
        self.row["publishes"] += 1

    def unpublish(self):
        with contextlib.suppress(KeyError):
            self.arena.unpublish(self.random.choice(NAMES))

    def read(self):
        name = self.attached.name if self.attached else self.random.choice(NAMES)
        if self.trap.state == board.REFRESHING:  # so that there is a version to refresh to
            self.publish(name)
            if self.attached is None:
                self.attach(name)
                self.publish(name)
        self.follow(name, self.verify_version)

    def verify_version(self, found):
        key = int(found["key"].read())
        self.verify(found["host"], key)
        self.verify(found["storage"], key)


class Pauser(Sharer):
    """Pauses outside any turn, and keeps what it has attached meanwhile."""

    STATES = (board.PAUSING, board.PAUSED, board.RESUMING, *Sharer.STATES)
    rpc_share = 0

    def actions(self):
        methods = [*[self.pause] * 3, self.work, self.publish, self.read, self.read]
        return dict(zip(self.STATES, methods, strict=True))


class Taker(Worker):
    """Takes turns. Between two, it gives up its idle memory, or swaps all of it out."""

    STATES = (
        *(board.QUEUED, board.HOLDING_IDLE),
        *(board.HOLDING_SWAP, board.PAUSING, board.PAUSED, board.RESUMING),
    )

    def actions(self):
        return dict(zip(self.STATES, [self.idle] * 2 + [self.swap] * 4, strict=True))

    def idle(self):
        self.in_turn(lambda: self.hold(board.HOLDING_IDLE))

    def swap(self):
        self.in_turn(self.pause, lambda: self.hold(board.HOLDING_SWAP))

    def hold(self, state):
        with self.trap.during(state):
            self.use_turn()

    def use_turn(self):
        self.step()
        if not self.arena.poison and self.random.random() < 0.05:  # it takes many leases
            self.arena.alloc(TURN - 10 * MIB).free()
        self.verify_held()
