"""On a GPU, training under `run` gives the same bits as with PyTorch's own allocator.

The stand-in's kernels compute nothing, so there these programs only have to break no rule.
"""

import functools

import pytest

from tests.frameworks.cuda.harness import cases_in
from tests.frameworks.cuda.machine import on_standin


@pytest.fixture(scope="module")
def digest(run_case):
    @functools.cache
    def run(case, mode):
        env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}  # deterministic cuBLAS needs it
        return run_case(case, mode, env=env, devices=2 if case.endswith("two_gpus") else 1).value

    return run


@pytest.mark.parametrize("case", cases_in("arithmetic_cases"))
def test_same_bits(digest, case, run_mode):
    under_run = digest(case, run_mode)
    assert on_standin() or under_run == digest(case, "stock")
