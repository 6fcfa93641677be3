"""A side stream still writes to a buffer that the main one has finished with."""

import threading

import numpy as np

import arena_client as ac


def prefetch(target, arrived):
    arrived.wait()
    target[:] = 9


with ac.connect() as arena:  # noticed
    side, arrived = arena.new_stream(), threading.Event()
    with arena.step():  # reclaimed
        staging = arena.empty(64)  # allocated
        side.launch(prefetch, staging.numpy(), arrived)
    weights = arena.from_array(np.ones(64, np.float32))
    arrived.set()
    side.synchronize()
    print(weights.read().sum())
