"""Real CUDA PyTorch and real CuPy, under ``scripts/with-standin`` or with ``--gpu``.

harness.py says how to add a case.
"""

import contextlib

import pytest

from tests.frameworks.cuda.harness import RUN_MODES, Runner
from tests.frameworks.cuda.machine import count_gpus, on_standin


@pytest.fixture(scope="session")
def run_case(pytestconfig):
    """Calling this runs a case. See ``Runner.__call__``."""
    if pytestconfig.getoption("--gpu"):
        runner = Runner(count_gpus())
    elif on_standin():
        runner = Runner()
    else:
        pytest.skip("needs scripts/with-standin or --gpu; `make test-cuda` runs it")
    with contextlib.closing(runner):
        yield runner


@pytest.fixture(params=RUN_MODES)
def run_mode(request):
    return request.param
