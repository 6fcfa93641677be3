"""The GPU benchmarks' code runs on the stand-in, and none of its times gets out."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.gpu import training
from benchmarks.gpu.__main__ import SECONDS
from benchmarks.runner import ROOT
from tests import standin

pytestmark = pytest.mark.standin


@pytest.fixture
def gpu_bench(tmp_path):
    def run(*arguments, **knobs):
        command = [sys.executable, "-m", "benchmarks.gpu", f"--output={tmp_path}/out", *arguments]
        env = standin.environment(**knobs)
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert not list(tmp_path.iterdir())
        assert not re.search(r"\d(\N{MULTIPLICATION SIGN}| [nµm]?s\b| GB/s)", done.stdout)
        return done

    return run


def test_it_fails_with_no_gpu(gpu_bench):
    done = gpu_bench(devices=0)
    assert (done.returncode, done.stdout) == (1, "")
    assert "need a GPU" in done.stderr


def test_it_refuses_to_time_the_stand_in(gpu_bench):
    done = gpu_bench("gpu.kernels")
    assert (done.returncode, done.stdout) == (1, "")
    assert "stand-in" in done.stderr


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("gpu.allocators", ["`alloc(n).free()`", "`generate_kv`"]),
        ("gpu.kernels", ["in one span", "in 1,000 spans", "check kernel"]),
        ("gpu.switching", ["`idle` switch", "`swap` switch"]),
        (
            "gpu.training",
            ["poison off", "with poison", "in debug mode", "--watch`", "--watch --debug`"],
        ),
    ],
)
def test_a_rehearsal_reaches_the_rows(gpu_bench, name, rows):
    done = gpu_bench("--rehearse", name)
    assert done.returncode == 0, done.stderr
    ran = [line for line in done.stdout.splitlines() if line.endswith(": ran")]
    assert all(any(row in line for line in ran) for row in rows), done.stdout


def test_the_time_limits_fit_in_eight_minutes():
    assert sum(SECONDS.values()) < 8 * 60


@pytest.mark.parametrize("losses", [[9.0, float("nan")], [8.0, 8.0]])
def test_a_trainer_that_computes_something_else_is_not_timed(losses):
    stock = SimpleNamespace(variant="stock", losses=[9.0, 8.0])
    training.require_same_training(stock, stock)
    with pytest.raises(training.TrainerError, match="poison trainer's losses"):
        training.require_same_training(SimpleNamespace(variant="poison", losses=losses), stock)
