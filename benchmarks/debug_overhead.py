"""What poison and debug mode add to a step of examples/numpy_mlp.py, under the NumPy hook."""

import contextlib
import logging

from threadpoolctl import threadpool_limits

import arena_client as ac
from benchmarks.harness import Row, Trial, at_most, compare, interleave, show, timed
from examples.numpy_mlp import Trainer

STEPS = 10  # in each trial
ROUNDS = 40
WARM_UP = 3  # rounds; enough to fill the quarantine


def _hooked(arena: ac.Arena) -> Trial:
    with arena.use("numpy"):
        trainer = Trainer()

    def step() -> None:
        with arena.step():
            trainer.step()

    def trial() -> float:
        with arena.use("numpy"):
            return timed(step, STEPS)()

    return trial


def run() -> list[Row]:
    logging.getLogger("arena").setLevel(logging.ERROR)
    with contextlib.ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))  # BLAS threads that spin make the times noisy
        plain = stack.enter_context(ac.spawn("host", poison=False, debug=False))
        poison = stack.enter_context(ac.connect(plain.address, poison=True, debug=False))
        debug = stack.enter_context(ac.connect(plain.address, debug=True))
        trials = {
            "numpy": timed(Trainer().step, STEPS),
            "plain": _hooked(plain),
            "poison": _hooked(poison),
            "debug": _hooked(debug),
        }
        times = interleave(trials, ROUNDS, WARM_UP)
        if findings := debug.findings():
            raise RuntimeError(f"the example has a finding:\n{findings[0]}")
    rows = []
    for name, label, bound in (("poison", "poison", 1.25), ("debug", "debug mode", 2)):
        work = f"A NumPy training step with {label}"
        rows.append(compare(work, "the arena alone", times[name], times["plain"], at_most(bound)))
        rows.append(compare(work, "NumPy's own allocator", times[name], times["numpy"]))
    return rows


if __name__ == "__main__":
    show(run())
