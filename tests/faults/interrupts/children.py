"""A program that starts children in every way, while it keeps its arena busy.

Usage: children.py RUNS [SOCKET]. With no socket it only uses NumPy, as under `arena-broker run`.
"""

import collections
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np


def close_descriptors():
    """Do as a daemon or pexpect does, and leave time for any other thread to trip over that."""
    os.closerange(3, 1024)
    time.sleep(0.002)


def with_preexec_fn():
    return subprocess.run(["true"], preexec_fn=lambda: time.sleep(0.001)).returncode


def with_fork():
    if not (child := os.fork()):
        close_descriptors()
        os.execvp("true", ["true"])
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def with_multiprocessing():
    child = multiprocessing.get_context("fork").Process(target=lambda: allocate(open_arena()))
    child.start()
    child.join()
    return child.exitcode


def open_arena():
    if len(sys.argv) > 2:
        import arena_client

        return arena_client.connect(sys.argv[2], timeout=60)
    return None


def allocate(arena):
    """Make the arena grow, so that it has just called the broker."""
    if arena:
        arena.alloc("1MiB").free()
        arena.trim()
    else:
        kept.append(np.empty(1 << 20, "uint8"))


if __name__ == "__main__":
    own, kept, statuses = open_arena(), [], collections.Counter()
    for _ in range(int(sys.argv[1])):
        for start in (with_preexec_fn, with_fork, with_multiprocessing):
            allocate(own)
            statuses[start()] += 1
    print(dict(statuses))
