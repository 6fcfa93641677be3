import contextlib

import pytest

from arena_client.transport.forks import gate
from arena_proto import arena_pb2 as pb
from tests.support.brokers import Broker, eventually
from tests.support.processes import Job

MIB = 1 << 20


def on(*backends):
    return pytest.mark.parametrize("backend", backends)


on_host = on("host")
on_descriptors = on("host", "cuda-fd")


@pytest.fixture
def cleanup(driver_controls):
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_broker(cleanup, backend, cuda_env):
    """Start a broker that the test may harm."""

    def start(*flags, env=cuda_env):
        handles = backend.removeprefix("cuda-")
        device = [] if backend == "host" else ["--device=0", f"--handles={handles}"]
        return cleanup.enter_context(Broker(*device, *flags, env=env))

    return start


@pytest.fixture(scope="session")
def _small_brokers():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def small(_small_brokers, backend, cuda_env):
    """An empty broker of 64 MiB, which the test must leave running and with no clients.

    It waits long for idle memory, so that a busy machine causes no refusal.
    """
    stack, running = _small_brokers
    if backend not in running:
        handles = backend.removeprefix("cuda-")
        device = [] if backend == "host" else ["--device=0", f"--handles={handles}"]
        flags = [*device, "--capacity=64MiB", "--trim-wait=30"]
        running[backend] = stack.enter_context(Broker(*flags, env=cuda_env))
    broker = running[backend]
    if names := [each.name for each in buffers(broker)]:
        with broker.connect() as arena:
            for name in names:
                arena.unpublish(name)
    eventually(lambda: not broker.status().clients and not reserved(broker))
    return broker


@pytest.fixture
def connect(cleanup):
    return lambda broker, **options: cleanup.enter_context(broker.connect(**options))


@pytest.fixture
def start_job(cleanup):
    return lambda broker: cleanup.enter_context(contextlib.closing(Job(broker)))


def reserved(broker):
    return broker.status().reserved_bytes


def states(broker):
    return {client.name: client.state for client in broker.status().clients}


def buffers(broker):
    with gate:
        return broker.stub.ListBuffers(pb.ListBuffersRequest(), timeout=30).buffers


def await_loss(arena):
    eventually(lambda: not arena._runtime.life.connected)


def restart(broker):
    broker.kill()
    broker.start()
