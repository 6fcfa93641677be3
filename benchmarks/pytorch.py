"""Whole PyTorch training steps on the CPU, beside the stock allocator and preloaded ones."""

import os
import statistics
from ctypes.util import find_library

from benchmarks.harness import Row, at_most, compare, show, size_name
from benchmarks.jobs import Job, Way, race, under_run

_STOCK = "stock PyTorch"
_WAYS = {_STOCK: Way(), "run": under_run()}
_DEBUG = {"run --debug": under_run("--debug")}
_PRELOADED = {"tcmalloc": "tcmalloc_minimal", "mimalloc": "mimalloc"}


def _step(model: str, jobs: dict[str, Job], way: str, bound: float, peer: str = _STOCK) -> Row:
    work = f"{model} under `{way}`"
    return compare(work, peer, jobs[way].seconds, jobs[peer].seconds, at_most(bound))


def _large(model: str, bound: float) -> list[Row]:
    libraries = {name: find_library(library) for name, library in _PRELOADED.items()}
    peers = {name: Way(env={"LD_PRELOAD": path}) for name, path in libraries.items() if path}
    jobs, label = race(f"torch_steps.{model}", _WAYS | _DEBUG | peers, 15, warm_up=3), f"`{model}`"
    rows = [_step(label, jobs, "run", bound), _step(label, jobs, "run --debug", 1)]
    if not peers:
        detail = "neither is installed"
        return [*rows, Row(f"{label} under `run`", "tcmalloc or mimalloc", None, detail=detail)]
    peer = min(peers, key=lambda name: statistics.median(jobs[name].seconds))
    ours, theirs = jobs["run"].peak_resident_bytes, jobs[peer].peak_resident_bytes
    detail = f"{size_name(ours)} beside {size_name(theirs)}"
    memory = Row("its peak resident memory", peer, ours / theirs, at_most(1), detail=detail)
    return [*rows, _step(label, jobs, "run", 0.97, peer), memory]


def run() -> list[Row]:
    rows = _large("gpt", 0.65) + _large("resnet", 0.75)
    cores = len(os.sched_getaffinity(0))
    for model in ("gpt", "resnet"):
        jobs = race(f"torch_steps.{model}", _WAYS, 11, threads=cores)
        rows.append(_step(f"`{model}` on {cores} threads", jobs, "run", 1))
    jobs = race("torch_steps.gptsmallvocab", {_STOCK: Way()} | _DEBUG, 31, warm_up=5)
    rows.append(_step("`gptsmallvocab`", jobs, "run --debug", 1.4))
    jobs = race("torch_steps.gpttiny", _WAYS | _DEBUG, 201, warm_up=20)
    worst = jobs["run --debug"].seconds, jobs[_STOCK].seconds
    return [
        *rows,
        _step("`gpttiny`", jobs, "run", 1),
        compare("`gpttiny` under `run --debug`", _STOCK, *worst),
    ]


if __name__ == "__main__":
    show(run())
