"""The manifests' placeholder for your training program: a least-squares fit.

Its tensors live in the arena and its arithmetic is NumPy's, so it runs on any device with no
framework installed. The environment says where the broker is.
"""

import numpy as np

import arena_client as ac


def main() -> None:
    rng = np.random.default_rng(0)
    truth = rng.standard_normal(32)
    with ac.connect() as arena:
        weights = arena.zeros(32, "float64", persistent=True)
        for _ in range(100):
            with arena.step():
                batch = arena.from_array(rng.standard_normal((256, 32)))
                x, w = batch.read(), weights.read()
                weights.write(w - 0.5 * x.T @ (x @ w - x @ truth) / len(x))
        error = np.abs(weights.read() - truth).max()
        print(f"trained for {arena.stats().step} steps on {arena.device}: error {error:.1e}")


if __name__ == "__main__":
    main()
