"""Real CUDA PyTorch over the stand-in driver, for what does not depend on a GPU.

That is the allocator's time on the host, and the memory that it reserves.
"""

import os

from benchmarks.harness import Row, at_most, compare, show, size_name
from benchmarks.jobs import Way, race
from benchmarks.runner import ROOT

_VENV = ROOT / os.environ.get("CUDA_VENV", ".venv-cuda")


def _way(*prefix: str, **env: str) -> Way:
    path = f"{_VENV / 'bin'}:{os.environ['PATH']}"
    return Way(prefix, env | {"PATH": path}, (str(ROOT / "scripts" / "with-standin"), "python"))


_STOCK, _OURS = _way(), _way("-m", "arena_cli", "run")
_EXPANDABLE = _way(PYTORCH_ALLOC_CONF="expandable_segments:True")


def _host_time(program: str, work: str, bound: float) -> Row:
    jobs = race(f"torch_cuda.{program}", {"ours": _OURS, "stock": _STOCK}, 201, warm_up=20)
    times = jobs["ours"].seconds, jobs["stock"].seconds
    return compare(f"1,000 of `torch.empty`, {work}", "PyTorch's allocator", *times, at_most(bound))


def _reserved(model: str) -> list[Row]:
    (live, ours), (_, theirs) = (
        race(f"torch_cuda.{model}", {"only": way}, 1, warm_up=0)["only"].results[0]
        for way in (_OURS, _EXPANDABLE)
    )
    peers = [("`expandable_segments`", theirs, 1.0)]
    if model == "decoding":
        peers.append(("peak live", live, 1.08))
    return [
        Row(
            f"peak reserved, {model}",
            peer,
            ours / nbytes,
            at_most(bound),
            detail=f"{size_name(ours)} beside {size_name(nbytes)}",
        )
        for peer, nbytes, bound in peers
    ]


def run() -> list[Row]:
    rows = [_host_time("one_size", "4 KiB", 0.93), _host_time("churn", "under churn", 0.7)]
    for model in ("gpt2", "bert_varlen", "resnet50", "decoding"):
        rows += _reserved(model)
    return rows


if __name__ == "__main__":
    show(run())
