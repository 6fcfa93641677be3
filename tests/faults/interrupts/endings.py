"""A correct program that exits while its daemon threads allocate, many times over.

Usage: endings.py WORK RUNS [SOCKET]. It imports its libraries once, and forks for each run. Each
child then shuts its interpreter down in the usual way. With RUNS of 0 it makes one run itself.
"""

import collections
import os
import random
import signal
import sys
import threading
import time

import numpy as np

STATUS = 7


def with_numpy():
    return lambda: np.empty(random.randrange(1, 2_000_000))


def with_torch():
    return lambda: torch.empty(random.randrange(1, 2_000_000)).narrow(0, 0, 1).add_(1)


def with_arena(**options):
    arena = ac.connect(sys.argv[3], timeout=60, **options)
    kept.append(arena.zeros(9, persistent=True).numpy())  # it is dropped during the shutdown

    def work():
        with arena.step():
            arena.alloc(random.randrange(1, 1 << 20))
            arena.from_array(np.arange(9)).read()
            arena.zeros(9).numpy()
        if random.random() < 0.1:
            arena.trim()

    return work


WORK = {
    "numpy": with_numpy,
    "torch": with_torch,
    "lease": with_arena,
    "rpc": lambda: with_arena(mode="rpc"),
    "poison": lambda: with_arena(poison=True),
    "debug": lambda: with_arena(debug=True),
}


def run_once():
    signal.alarm(60)  # a hang shows as this signal
    work, working = WORK[sys.argv[1]](), threading.Event()

    def prefetch():
        while True:
            work()
            working.set()

    for _ in range(3):
        threading.Thread(target=prefetch, daemon=True).start()
    working.wait()
    time.sleep(random.uniform(0, 0.01))
    sys.exit(STATUS)


if __name__ == "__main__":
    kept = []
    if sys.argv[1] == "torch":
        import torch
    elif sys.argv[1] != "numpy":
        import arena_client as ac

        with ac.connect(sys.argv[3], timeout=60) as first:  # for what is imported on first use
            first.zeros(9).numpy()
    if not int(sys.argv[2]):
        run_once()
    statuses = collections.Counter()
    for _ in range(int(sys.argv[2])):
        if not (child := os.fork()):
            run_once()
        statuses[os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])] += 1
    print(dict(statuses))
