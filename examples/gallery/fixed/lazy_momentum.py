"""The first step is a warm-up that reclaims nothing."""

import numpy as np

import arena_client as ac

state = {}


def update(weights, gradient):
    if "momentum" not in state:
        state["momentum"] = np.zeros_like(gradient)
    state["momentum"] += gradient
    weights -= 0.1 * state["momentum"]
    state["momentum"] *= 0.9


with ac.connect() as arena, arena.use("numpy"):
    weights = np.ones(1024)
    for number in range(4):
        with arena.step(reclaim=number > 0):
            update(weights, 2 * weights)
        if np.isnan(weights).any():
            raise SystemExit(arena.explain(weights))
        print(number, weights.sum())
