"""A transformer's training step under the PyTorch hook and `--watch`, beside stock PyTorch."""

import contextlib
import json
import math
import os
import select
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.gpu import SCALES
from benchmarks.harness import Row, at_most, compare, duration, interleave, size_name

_STOCK = "stock PyTorch"
_SANITIZER_SECONDS = 45
_STEPS = {
    "arena": ("transformer training step, poison off", at_most(1.01)),
    "poison": ("the same with poison", at_most(1.15)),
    "debug": ("the same in debug mode, with operator checks", at_most(1.5)),
    "watch": ("the same under `run --watch`", at_most(1.01)),
    "watch-debug": ("the same under `run --watch --debug`, with operator checks", at_most(1.5)),
}
_RUN_FLAGS = {"watch": ["--watch"], "watch-debug": ["--watch", "--debug"]}


class TrainerError(RuntimeError):
    pass


class Trainer:
    """A process of trainer.py. It is idle between turns."""

    def __init__(self, variant: str, scale_name: str, under: Sequence[str] = ()) -> None:
        self.variant = variant
        self.losses: list[float] = []
        self.peak = 0
        env = dict(os.environ)
        if variant == "expandable":
            env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        launcher = ["-m", "arena_cli", "run", *_RUN_FLAGS[variant]] if variant in _RUN_FLAGS else []
        program = ["-m", "benchmarks.gpu.trainer", variant, scale_name]
        command = [*under, sys.executable, *launcher, *program]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=env
        )

    def steps(self, count: int, patience: float = 120) -> float:
        """Return the seconds of one step."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with contextlib.suppress(BrokenPipeError):
            requests.write(b"%d\n" % count)
        line = b"\n"
        while not line.startswith(b"{"):  # libraries print things too
            if not select.select([answers], [], [], patience)[0]:
                raise TrainerError(f"the {self.variant} trainer took over {patience:g} s")
            if not (line := answers.readline()):
                raise TrainerError(f"the {self.variant} trainer has ended")
        answer = json.loads(line)
        self.losses.append(answer["loss"])
        self.peak = answer["peak"]
        return float(answer["seconds"])

    def close(self) -> None:
        if self._process.returncode is not None:
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
        self._process.kill()
        self._process.wait()


def require_same_training(trainer: Trainer, stock: Trainer) -> None:
    """GPU sums are not bit-reproducible, so the first losses must be near and the rest finite."""
    near = math.isclose(trainer.losses[0], stock.losses[0], rel_tol=0.01)
    if not (near and all(map(math.isfinite, trainer.losses))):
        raise TrainerError(f"the {trainer.variant} trainer's losses are {trainer.losses}")


def _peak(ours: Trainer, theirs: Trainer, beside: str) -> Row:
    work, target = "peak reserved in that training", at_most(1)
    if not theirs.peak:
        return Row(work, beside, None, target, detail="PyTorch reserved no GPU memory")
    detail = f"{size_name(ours.peak)} beside {size_name(theirs.peak)}"
    return Row(work, beside, ours.peak / theirs.peak, target, detail=detail)


def _under_sanitizer(scale_name: str, stock_seconds: float) -> Row:
    work = "the same under `compute-sanitizer`, with no arena"
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
    if not (tool := shutil.which("compute-sanitizer", path=search_path)):
        return Row(work, _STOCK, None, detail="compute-sanitizer is not installed")
    with contextlib.closing(Trainer("sanitizer", scale_name, [tool])) as trainer:
        try:
            _, seconds = (trainer.steps(1, _SANITIZER_SECONDS) for _ in range(2))
        except TrainerError as error:
            return Row(work, _STOCK, None, detail=str(error))
    detail = f"one step: {duration(seconds)} beside {duration(stock_seconds)}"
    return Row(work, _STOCK, seconds / stock_seconds, detail=detail)


def run(scale_name: str = "full") -> Iterator[Row]:
    scale = SCALES[scale_name]
    with contextlib.ExitStack() as stack:
        trainers = {
            variant: stack.enter_context(contextlib.closing(Trainer(variant, scale_name)))
            for variant in ("stock", "expandable", *_STEPS)
        }
        stock = trainers["stock"]

        def time_beside_stock(variant: str) -> dict[str, list[float]]:
            trials = {
                name: partial(trainers[name].steps, scale.steps) for name in ("stock", variant)
            }
            times = interleave(trials, scale.rounds, warm_up=2)
            require_same_training(trainers[variant], stock)
            trainers[variant].close()
            return times

        for variant, (work, target) in _STEPS.items():
            times = time_beside_stock(variant)
            yield compare(work, _STOCK, times[variant], times["stock"], target)
        yield _peak(trainers["arena"], stock, _STOCK)
        times = time_beside_stock("expandable")
        yield _peak(trainers["arena"], trainers["expandable"], "PyTorch with `expandable_segments`")
    yield _under_sanitizer(scale_name, statistics.median(times["stock"]))
