"""A scope keeps its output, but not the block that its other result is a view of."""

import numpy as np

import arena_client as ac


def attend(arena, x):
    with arena.scope("attention") as scope:  # reclaimed
        qkv = arena.from_array(np.stack([x, 2 * x, 3 * x]))  # allocated
        keys = qkv.view(x.size, x.size)
        output = arena.from_array(qkv.numpy().prod(axis=0))
        scope.keep(output)
    return output, keys


with ac.connect() as arena:
    output, keys = attend(arena, np.arange(4, dtype=np.float32))
    print(output.read())
    print(keys.read())  # used
