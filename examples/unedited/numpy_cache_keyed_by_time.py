"""A simulation caches each step's forcing under a time that never comes again."""

import functools

import numpy as np

POSITIONS = np.linspace(0, 2 * np.pi, 16384)
DT = 0.01


@functools.cache  # kept
def forcing(time):
    return np.sin(POSITIONS - time)  # allocated


height, work = np.zeros_like(POSITIONS), 0.0
for step in range(800):
    height += DT * (forcing(step * DT) - 0.1 * height)
    work += DT * np.mean(forcing(step * DT) * height)
print(f"work done: {work:.4f}")
