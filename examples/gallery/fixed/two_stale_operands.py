"""The operands are kept."""

import numpy as np

import arena_client as ac


def add(a, b):
    ac.require_live(a=a, b=b)
    return a.numpy() + b.numpy()


with ac.connect() as arena:
    with arena.scope("block") as scope:
        residual = arena.from_array(np.ones(4))
        branch = arena.from_array(np.arange(4.0))
        scope.keep(residual, branch)
    print(add(residual, branch))
