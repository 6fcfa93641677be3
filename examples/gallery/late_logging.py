"""To avoid a wait in every step, losses are read later, when their steps have ended."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    pending = []
    for number in range(1, 9):
        with arena.step():  # reclaimed
            loss = arena.from_array(np.float32(1 / number))  # allocated
            pending.append(loss)
        if number % 4 == 0:
            print(sum(each.read() for each in pending) / 4)  # used
            pending.clear()
