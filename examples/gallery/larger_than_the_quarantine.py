"""Missed: a block too large to quarantine is reused, and then written through an old view."""

import arena_client as ac

with ac.connect(quarantine="1MiB") as arena:
    with arena.step():
        cache = arena.zeros((512, 1024)).numpy()
    with arena.step():
        activations = arena.zeros((512, 1024))
        cache[0] = 1
        print(activations.read().sum())
