"""A two-layer network whose weights, activations and gradients all live in an arena."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import arena_client as ac
from arena_cli.demo.libraries import Library

_HIDDEN, _CLASSES, _BATCH = 128, 10, 64
_TRAINING_ROWS = 1500
_RATE = 0.2
_REPORTED_STEPS = (1, 10, 100, 300, 1000, 2000)


class Progress(NamedTuple):
    loss: float
    accuracy: float
    stats: ac.Stats


class _Network:
    def __init__(self, arena: ac.Arena, library: Library, random: np.random.Generator) -> None:
        self._arena, self._view, self._xp = arena, library.view, library.xp
        shapes = (64, _HIDDEN), (_HIDDEN, _CLASSES)
        self._w1, self._w2 = (self.put(random.normal(0, (2 / n) ** 0.5, (n, m))) for n, m in shapes)
        self._b1, self._b2 = (self._view(arena.zeros(m, "float32")) for _, m in shapes)

    def put(self, array: np.ndarray[Any, Any]) -> Any:
        return self._view(self._arena.from_array(array.astype("float32")))

    def _product(self, a: Any, b: Any) -> Any:
        out = self._view(self._arena.empty((a.shape[0], b.shape[1]), "float32"))
        return self._xp.matmul(a, b, out=out)

    def forward(self, x: Any) -> tuple[Any, Any]:
        xp = self._xp
        hidden = self._product(x, self._w1)
        hidden += self._b1
        xp.maximum(hidden, 0, out=hidden)
        chances = self._product(hidden, self._w2)
        chances += self._b2
        chances -= chances.max(axis=1, keepdims=True)
        xp.exp(chances, out=chances)
        chances /= chances.sum(axis=1, keepdims=True)
        return hidden, chances

    def learn(self, x: Any, one_hot: Any) -> None:
        hidden, error = self.forward(x)
        error -= one_hot
        error *= _RATE / len(x)
        hidden_error = self._product(error, self._w2.T)
        hidden_error *= hidden > 0
        self._w2 -= self._product(hidden.T, error)
        self._b2 -= error.sum(axis=0)
        self._w1 -= self._product(x.T, hidden_error)
        self._b1 -= hidden_error.sum(axis=0)


def train(arena: ac.Arena, library: Library) -> Iterator[Progress]:
    from sklearn.datasets import load_digits

    xp, random, digits = library.xp, np.random.default_rng(0), load_digits()
    order = random.permutation(len(digits.target))
    with library.computing(arena):
        network = _Network(arena, library, random)
        images = network.put(digits.data[order] / 16)
        one_hot = network.put(np.eye(_CLASSES)[digits.target[order]])
        arena.mark_step_boundary()

        for step in range(1, _REPORTED_STEPS[-1] + 1):
            start = int(random.integers(_TRAINING_ROWS - _BATCH))
            with arena.step():
                network.learn(images[start : start + _BATCH], one_hot[start : start + _BATCH])
            if step not in _REPORTED_STEPS:
                continue
            with arena.scope("evaluation"):
                chances = network.forward(images)[1]
                right = (chances * one_hot).sum(axis=1)
                loss = -float(xp.log(right[:_TRAINING_ROWS]).mean())
                accuracy = float((right == chances.max(axis=1))[_TRAINING_ROWS:].mean())
            yield Progress(loss, accuracy, arena.stats())
