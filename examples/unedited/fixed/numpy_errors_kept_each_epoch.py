"""Each batch logs only its mean error."""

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
        squared = residual**2
        losses.append(squared.mean())
    print(f"epoch {epoch}: loss {sum(losses).mean() / len(losses):.4f}")
