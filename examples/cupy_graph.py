"""Fit a linear model in plain CuPy, with the training step captured in a CUDA graph.

python examples/cupy_graph.py
arena-broker run --poison examples/cupy_graph.py

It needs a GPU. CuPy does not allow cuBLAS inside a capture, so products are written as sums.
"""

import argparse

import cupy as cp
import numpy as np


def make_batch(random: np.random.Generator, truth: np.ndarray) -> tuple[cp.ndarray, cp.ndarray]:
    x = random.standard_normal((512, len(truth)), np.float32)
    return cp.asarray(x), cp.asarray((x * truth).sum(axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a linear model with a captured graph.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    random = np.random.default_rng(0)
    truth = random.standard_normal(256, np.float32)
    training, loading = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)

    with training:
        weights = cp.zeros(len(truth), cp.float32)
        x, y = make_batch(random, truth)

        def step() -> cp.ndarray:
            error = (x * weights).sum(axis=1) - y
            weights[...] -= 0.1 / len(y) * (x * error[:, None]).sum(axis=0)
            return (error * error).sum() / len(y)

        step()  # compiles the kernels
        training.begin_capture()
        loss = step()
        graph = training.end_capture()

        for number in range(1, steps + 1):
            with loading:
                next_x, next_y = make_batch(random, truth)
            training.wait_event(loading.record())
            x[...], y[...] = next_x, next_y
            # CuPy has no record_stream, so the stream that owns the batch waits for the copy.
            loading.wait_event(training.record())
            graph.launch(training)
            if number == 1 or number % 20 == 0:
                print(f"step {number:4}  loss {float(loss)!r}")


if __name__ == "__main__":
    main()
