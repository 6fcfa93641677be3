"""The statistics are persistent."""

import numpy as np

import arena_client as ac

with ac.connect(quarantine="1MiB") as arena:
    with arena.step():
        statistics = arena.zeros(16, persistent=True).numpy()
    for _ in range(100):
        with arena.step():
            activations = arena.zeros((256, 256))
    with arena.step():
        activations = arena.from_array(np.ones((256, 256), np.float32))
        statistics[3] = 100
        print(activations.read().sum())
