"""Each batch logs its whole error matrix instead of the mean, until the epoch ends."""

import numpy as np

random = np.random.default_rng(0)
inputs = random.standard_normal((1024, 16))
targets = inputs @ random.standard_normal((16, 512))
weights = np.zeros((16, 512))

for epoch in range(4):
    losses = []
    for _ in range(200):
        rows = random.integers(len(inputs), size=64)
        residual = inputs[rows] @ weights - targets[rows]
        weights -= 0.005 * inputs[rows].T @ residual / len(rows)
        squared = residual**2  # allocated
        losses.append(squared)  # kept
    print(f"epoch {epoch}: loss {sum(losses).mean() / len(losses):.4f}")
