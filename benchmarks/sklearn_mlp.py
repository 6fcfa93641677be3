"""A scikit-learn MLP fit under ``arena-broker run``, beside the same program under ``python``.

Both processes stay up and fit in turn, so start-up is left out.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator

from benchmarks.harness import Row, Trial, at_most, compare, interleave, show

ROUNDS = 18
EPOCHS = 20
_RUN = ["-m", "arena_cli", "run", "--device=host"]


def serve_fits() -> None:
    """For each line of input, fit, and print the seconds taken and a digest of the weights."""
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore")  # it is stopped before it converges
    samples, labels = load_digits(return_X_y=True)
    for _ in sys.stdin:
        model = MLPClassifier((256, 128), max_iter=EPOCHS, tol=0, random_state=0)
        start = time.perf_counter()
        model.fit(samples / 16, labels)
        seconds = time.perf_counter() - start
        weights = b"".join(each.tobytes() for each in model.coefs_ + model.intercepts_)
        print(seconds, hashlib.sha256(weights).hexdigest(), flush=True)


@contextlib.contextmanager
def _fitter(prefix: list[str], digests: set[str]) -> Iterator[Trial]:
    with subprocess.Popen(
        [sys.executable, *prefix, "-m", "benchmarks.sklearn_mlp", "--serve"],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # idle threads would spin against the other
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:

        def fit() -> float:
            assert process.stdin and process.stdout and process.stderr
            print(file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise RuntimeError(f"the fit failed:\n{process.stderr.read()}")
            seconds, digest = reply.split()
            digests.add(digest)
            return float(seconds)

        try:
            yield fit
        finally:
            process.communicate()


def run() -> list[Row]:
    digests: set[str] = set()
    prefixes = {"plain": [], "hooked": _RUN, "poisoned": [*_RUN, "--poison"]}
    with contextlib.ExitStack() as stack:
        fits = {name: stack.enter_context(_fitter(it, digests)) for name, it in prefixes.items()}
        times = interleave(fits, ROUNDS)
    if len(digests) != 1:
        raise RuntimeError("the weights are not bit-identical")
    work, beside = "a scikit-learn MLP fit under", "plain `python`"
    return [
        compare(f"{work} `run`", beside, times["hooked"], times["plain"], at_most(1.05)),
        compare(f"{work} `run --poison`", beside, times["poisoned"], times["plain"]),
    ]


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve_fits()
    else:
        show(run())
