"""NumPy programs, from the hardest case for an allocator to an ordinary one."""

import hashlib
import warnings
from collections.abc import Callable

import numpy as np


def arithmetic() -> Callable[[], float]:
    """Nothing but operators on arrays of 64 bytes."""

    def one_round() -> float:
        x, rate = np.linspace(0, 1, 8), np.full(8, 0.5)
        for _ in range(10_000):
            x = x * rate + rate - x * x
        return float(x.sum())

    return one_round


def control_loop() -> Callable[[], float]:
    """A policy and a simulator over a state of four numbers, as in reinforcement learning."""

    def simulate(state: np.ndarray, push: float) -> np.ndarray:
        change = np.array([state[1], push, state[3], -push])
        return np.clip(state + 0.01 * change, -1, 1)

    def act(state: np.ndarray) -> np.ndarray:
        return simulate(state, float(np.tanh(state @ np.ones(4))))

    def one_round() -> float:
        state = np.zeros(4)
        for _ in range(10_000):
            state = act(state)
        return float(state.sum())

    return one_round


def mlp_fit() -> Callable[[], str]:
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")  # it is stopped before it converges
    samples, labels = load_digits(return_X_y=True)

    def one_round() -> str:
        model = MLPClassifier((256, 128), max_iter=10, tol=0, random_state=0)
        model.fit(samples / 16, labels)
        weights = b"".join(each.tobytes() for each in model.coefs_ + model.intercepts_)
        return hashlib.sha256(weights).hexdigest()

    return one_round
