"""The optimizer makes its state in the first step, which reclaims all of NumPy's arrays."""

import numpy as np

import arena_client as ac

state = {}


def update(weights, gradient):
    if "momentum" not in state:
        state["momentum"] = np.zeros_like(gradient)  # allocated
    state["momentum"] += gradient
    weights -= 0.1 * state["momentum"]  # used
    state["momentum"] *= 0.9


with ac.connect() as arena, arena.use("numpy"):
    weights = np.ones(1024)  # allocated
    for number in range(4):
        with arena.step(reclaim=True):  # reclaimed
            update(weights, 2 * weights)
        if np.isnan(weights).any():
            raise SystemExit(arena.explain(weights))  # asked
        print(number, weights.sum())
