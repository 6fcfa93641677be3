"""Each loss is kept until it has been read."""

import numpy as np

import arena_client as ac

with ac.connect() as arena:
    pending = []
    for number in range(1, 9):
        with arena.step() as step:
            loss = arena.from_array(np.float32(1 / number))
            pending.append(step.keep(loss))
        if number % 4 == 0:
            print(sum(each.read() for each in pending) / 4)
            pending.clear()
