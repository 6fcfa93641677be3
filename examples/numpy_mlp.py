"""Train a two-layer network with Adam, in plain NumPy. Nothing here knows about an arena.

python examples/numpy_mlp.py
arena-broker run --poison examples/numpy_mlp.py

Both print the same losses and the same digest of the weights.
"""

import argparse
import hashlib

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


class Adam:
    """Like every real optimizer, it creates its state in the middle of the first step."""

    def __init__(self, rate: float = 1e-3) -> None:
        self.rate = rate
        self.steps = 0
        self.moments: dict[str, tuple[Array, Array]] = {}

    def update(self, weights: dict[str, Array], gradients: dict[str, Array]) -> None:
        self.steps += 1
        for name, gradient in gradients.items():
            if name not in self.moments:
                self.moments[name] = np.zeros_like(gradient), np.zeros_like(gradient)
            mean, square = self.moments[name]
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            scale = np.sqrt(square / (1 - 0.999**self.steps)) + 1e-8
            weights[name] -= self.rate / (1 - 0.9**self.steps) * mean / scale


class Trainer:
    """Learns to tell ten noisy prototypes apart."""

    def __init__(self, batch: int = 256, inputs: int = 784, hidden: int = 256) -> None:
        self.batch = batch
        self.random = np.random.default_rng(0)
        self.labels = self.random.integers(10, size=4096)
        self.samples = 0.15 * self.normal(10, inputs)[self.labels] + self.normal(4096, inputs)
        self.weights = {
            "w1": self.normal(inputs, hidden) * (2 / inputs) ** 0.5,
            "b1": np.zeros(hidden, np.float32),
            "w2": self.normal(hidden, 10) * (1 / hidden) ** 0.5,
            "b2": np.zeros(10, np.float32),
        }
        self.optimizer = Adam()

    def normal(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def step(self) -> float:
        """Train on one batch and return its loss."""
        chosen = self.random.integers(len(self.labels), size=self.batch)
        x, right = self.samples[chosen], (np.arange(self.batch), self.labels[chosen])
        weights = self.weights

        hidden = np.maximum(x @ weights["w1"] + weights["b1"], 0)
        logits = hidden @ weights["w2"] + weights["b2"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = odds / odds.sum(axis=1, keepdims=True)
        loss = -np.log(probabilities[right]).mean()

        probabilities[right] -= 1
        d_logits = probabilities / self.batch
        d_hidden = (d_logits @ weights["w2"].T) * (hidden > 0)
        gradients = {
            "w1": x.T @ d_hidden,
            "b1": d_hidden.sum(axis=0),
            "w2": hidden.T @ d_logits,
            "b2": d_logits.sum(axis=0),
        }
        self.optimizer.update(weights, gradients)
        return float(loss)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(w.tobytes() for w in self.weights.values())).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a two-layer network in NumPy.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    trainer = Trainer()
    for step in range(1, steps + 1):
        loss = trainer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:4}  loss {loss:.6f}")
    print("weights", trainer.digest())


if __name__ == "__main__":
    main()
