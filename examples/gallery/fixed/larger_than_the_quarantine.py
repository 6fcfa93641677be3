"""The cache is persistent."""

import arena_client as ac

with ac.connect(quarantine="1MiB") as arena:
    with arena.step():
        cache = arena.zeros((512, 1024), persistent=True).numpy()
    with arena.step():
        activations = arena.zeros((512, 1024))
        cache[0] = 1
        print(activations.read().sum())
