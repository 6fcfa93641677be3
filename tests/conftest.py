"""Fixtures for all tests.

``arena`` and ``open_arena`` run a test in both modes on three back ends: the host, and CUDA with
each kind of handle. CUDA is the stand-in driver, or with ``--gpu`` the machine's real one.
"""

import contextlib
import ctypes
import os

import pytest

from tests import standin
from tests.support.brokers import Broker

BACKENDS = ("host", "cuda-fd", "cuda-ipc")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real CUDA driver")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, so runs only with --gpu")
    config.addinivalue_line("markers", "standin: needs the stand-in, so never runs with --gpu")
    for name in list(os.environ):
        if name.startswith(("ARENA_BROKER_", "ZTENSOR_ARENA_", "TORCHLEAN_ARENA_")):
            del os.environ[name]
    # So that no test can find a broker that it did not start.
    os.environ["ARENA_BROKER_DIR"] = "/nonexistent/arena-broker"
    if not config.getoption("--gpu"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        # Once loaded, it answers to libcuda.so.1 in this process. Children need `cuda_env`.
        if not hasattr(ctypes.CDLL(None), "standin_calls"):  # scripts/with-standin has loaded it
            ctypes.CDLL(str(standin.build() / "libcuda.so.1"), ctypes.RTLD_GLOBAL)


def pytest_collection_modifyitems(config, items):
    unwanted = "standin" if config.getoption("--gpu") else "gpu"
    config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(unwanted)])
    items[:] = [item for item in items if not item.get_closest_marker(unwanted)]


@pytest.fixture(scope="session")
def cuda_env(pytestconfig):
    """The environment for a child process that is to see this process's GPU."""
    return dict(os.environ) if pytestconfig.getoption("--gpu") else standin.environment()


@pytest.fixture(scope="session")
def shared_broker(cuda_env):
    """Return the long-lived broker for a back end. Tests that harm a broker start their own."""
    running = {}
    with contextlib.ExitStack() as stack:

        def get(backend):
            if backend not in running:
                handles = backend.removeprefix("cuda-")
                flags = [] if backend == "host" else ["--device=0", f"--handles={handles}"]
                running[backend] = stack.enter_context(Broker(*flags, env=cuda_env))
            return running[backend]

        yield get


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def alignment(backend):
    """Every block's alignment. On CUDA it is PyTorch's."""
    return 256 if backend == "host" else 512


@pytest.fixture(params=("lease", "rpc"))
def mode(request):
    return request.param


@pytest.fixture
def broker(shared_broker, backend):
    return shared_broker(backend)


@pytest.fixture
def driver_controls(pytestconfig):
    """The stand-in's controls, or None on a real GPU. The test must break no rule of CUDA's."""
    if pytestconfig.getoption("--gpu"):
        yield None
        return
    controls = standin.Controls()
    before = len(controls.violations())
    yield controls
    assert controls.violations()[before:] == []


@pytest.fixture
def open_arena(broker, mode, driver_controls):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(broker.connect(**{"mode": mode, **options}))


@pytest.fixture
def arena(open_arena):
    return open_arena()
