"""The arena is told about the side stream, so reuse waits for it."""

import threading

import numpy as np

import arena_client as ac


def prefetch(target, arrived):
    arrived.wait()
    target[:] = 9


with ac.connect() as arena:
    side, arrived = arena.new_stream(), threading.Event()
    with arena.step():
        staging = arena.empty(64)
        staging.record_stream(side)
        side.launch(prefetch, staging.numpy(), arrived)
    weights = arena.from_array(np.ones(64, np.float32))
    arrived.set()
    side.synchronize()
    print(weights.read().sum())
