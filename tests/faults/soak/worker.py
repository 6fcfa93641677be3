"""One client of the fault run. It checks every byte that it reads, and exits on a wrong one."""

import contextlib
import logging
import mmap
import os
import random
import signal
import time
import traceback

import numpy as np

import arena_client as ac

TIMEOUT = 2.0  # some stops and some gaps between brokers are longer
NAMES = [f"weights-{number}" for number in range(4)]
COUNTS = ("steps", "publishes", "attaches", "refusals", "unavailable", "rpc_arenas_lost", "bytes")
_COLUMNS = [(name, "i8") for name in (*COUNTS, "turns", "busy")]
_RAMP = np.arange(1 << 20, dtype="uint32")


def new_board(slots):
    """Return a table with a row for each worker, which forked processes share."""
    row = np.dtype(_COLUMNS)
    return np.ndarray(slots, row, mmap.mmap(-1, slots * row.itemsize))


def pattern(key, length):
    """No two keys agree, and neither do two places, so misplaced data shows as well."""
    return _RAMP[:length] * np.uint32(2 * key + 1) + np.uint32(key)


class Worker:
    def __init__(self, address, row, seed):
        self.address, self.row, self.random = address, row, random.Random(seed)
        self.mode = "rpc" if self.random.random() < 0.2 else "lease"
        self.arena = None
        self.held = {}  # storages and their keys, by role
        self.leaving = False

    def run(self):
        while not self.leaving:
            self.row["busy"] = 1
            try:
                self.turn()
            except ac.OutOfMemoryError:
                self.row["refusals"] += 1
            except ac.BrokerUnavailableError:
                self.row["unavailable"] += 1
                if self.arena and self.arena._runtime.life.lost:
                    self.lose_arena()
            self.row["turns"] += 1
            self.row["busy"] = 0
            time.sleep(self.random.uniform(0.05, 0.5))
        if self.arena:
            with contextlib.suppress(ac.BrokerUnavailableError):
                self.verify_held()
            self.arena.close()

    def lose_arena(self):
        assert self.mode == "rpc", f"a leased arena was lost: {self.arena._runtime.life.failure()}"
        self.row["rpc_arenas_lost"] += 1
        self.arena.close()
        self.arena, self.held = None, {}

    def turn(self):
        if not self.arena:
            poison = self.random.random() < 0.3
            self.arena = ac.connect(self.address, mode=self.mode, poison=poison, timeout=TIMEOUT)
        self.verify_held()
        actions = [self.step, self.keep, self.publish, self.attach, self.let_go, self.unpublish]
        self.random.choices(actions, [10, 3, 2, 3, 2, 0.3])[0]()

    def make(self, most, **options):
        key = self.random.getrandbits(30)
        data = pattern(key, self.random.randrange(1, most))
        return self.arena.from_array(data, **options), key

    def verify(self, storage, key):
        found = storage.read()
        assert np.array_equal(found, pattern(key, len(found))), f"wrong bytes in {storage}"
        self.row["bytes"] += found.nbytes

    def verify_held(self):
        for storage, key in self.held.values():
            self.verify(storage, key)

    def step(self):
        with self.arena.step():
            blocks = [self.make(1 << 19) for _ in range(self.random.randrange(1, 8))]
            for storage, key in blocks:
                self.verify(storage, key)
        self.row["steps"] += 1

    def keep(self):
        self.held[self.random.randrange(3)] = self.make(1 << 16, persistent=True)

    def publish(self):
        storage, key = self.make(1 << 17)
        contents = {"key": key, "host": pattern(key, 5000), "storage": storage}
        self.arena.publish(self.random.choice(NAMES), contents)
        self.row["publishes"] += 1

    def attach(self):
        try:
            found = self.arena.attach(self.random.choice(NAMES))
        except KeyError:
            return
        key = int(found["key"].read())
        self.verify(found["host"], key)
        self.verify(found["storage"], key)
        self.held["attached"] = found["storage"], key
        self.row["attaches"] += 1

    def let_go(self):
        self.held.pop("attached", None)
        self.arena.trim()

    def unpublish(self):
        with contextlib.suppress(KeyError):
            self.arena.unpublish(self.random.choice(NAMES))


class _ExitOnError(logging.Handler):
    def emit(self, record):
        os.write(2, f"{self.format(record)}\n".encode())
        os._exit(1)


def fork(address, row, seed):
    """Start a worker, and return its process id. SIGTERM asks it to finish."""
    worker = Worker(address, row, seed)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    pid = os.fork()
    if not pid:
        signal.signal(signal.SIGTERM, lambda *_: setattr(worker, "leaving", True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if pid:
        return pid
    try:
        logging.getLogger("arena").addHandler(_ExitOnError(logging.ERROR))
        worker.run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
