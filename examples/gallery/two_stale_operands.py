"""Both operands of a kernel died with their scope. Their sizes still agree."""

import numpy as np

import arena_client as ac


def add(a, b):
    ac.require_live(a=a, b=b)  # used
    return a.numpy() + b.numpy()


with ac.connect() as arena:
    with arena.scope("block"):  # reclaimed
        residual = arena.from_array(np.ones(4))  # allocated
        branch = arena.from_array(np.arange(4.0))  # allocated
    print(add(residual, branch))
