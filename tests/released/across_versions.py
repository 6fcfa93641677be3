"""The first release's client and broker, each against this tree's. `make test-released` runs it."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support.brokers import Broker, eventually
from tests.support.processes import Job, stopped

MIB = 1 << 20


def released():
    """Make the brokers and jobs that start in this block the released ones."""
    return mock.patch.object(sys, "executable", os.environ["RELEASED_PYTHON"])


@contextlib.contextmanager
def released_job(broker):
    with released():
        job = Job(broker)
    with contextlib.closing(job):
        assert "/build/released/" in job.run("ac.__file__")
        yield job


def is_released(broker):
    return b"/build/released/" in Path(f"/proc/{broker.process.pid}/maps").read_bytes()


# Every RPC that the released client makes on the host, in either mode.
WORK = """
    arena = connect(mode={mode!r}, debug=True, name="old")
    weights = arena.from_array(np.arange(4, dtype="float32"))
    arena.mark_step_boundary()
    for _ in range(3):
        with arena.step() as step:
            gone = arena.zeros(1 << 20)
            stale = gone.numpy()
            kept = step.keep(arena.from_array(weights))
    assert not gone.alive and np.isnan(stale).all()
    kept.pin(); arena.reset(); kept.unpin(); kept.persist()
    arena.explain(weights)
    arena.reserve("16MiB")
    with arena.capture() as capture:
        pass
    capture.release()
    freed = arena.zeros(4); view = freed.numpy(); freed.free(); view[0] = 1
    try:
        arena.check()
    except ac.CorruptionError as error:
        found = [each.kind for each in error.findings]
    try:
        arena.alloc("1TiB")
    except ac.OutOfMemoryError as error:
        found.append(error.over_quota)
    arena.publish("w", {{"w": weights}})
    shared = arena.attach("w")["w"].read().tolist()
    arena.unpublish("w")
    result = found, shared, kept.read().tolist(), arena.trim() > 0, arena.stats().step
    arena.close()
    result
"""
DONE = (["stale-write", True], [0, 1, 2, 3], [0, 1, 2, 3], True, 4)


@pytest.mark.parametrize("mode", ["lease", "rpc"])
def test_the_released_client_works_against_this_broker(mode):
    with Broker() as broker, released_job(broker) as job:
        assert not is_released(broker)
        assert job.run(WORK.format(mode=mode)) == DONE
        assert job.finish() == 0
        eventually(lambda: not broker.status().reserved_bytes)


@pytest.mark.parametrize("mode", ["lease", "rpc"])
def test_this_client_works_against_the_released_broker(mode):
    with released():
        broker = Broker()
    with broker, contextlib.closing(Job(broker)) as job:
        assert is_released(broker)
        assert job.run(WORK.format(mode=mode)) == DONE


def test_the_two_clients_share_buffers_and_idle_memory():
    flags = "--capacity=64MiB", "--trim-wait=30"
    with Broker(*flags) as broker, released_job(broker) as job, broker.connect() as arena:
        arena.publish("new", {"w": np.arange(3)})
        job.run("arena = connect(); arena.publish('old', arena.attach('new'))")
        assert arena.attach("old")["w"].read().tolist() == [0, 1, 2]
        job.run("arena.alloc('48MiB').free()")
        assert arena.alloc("48MiB").alive


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_the_released_client_survives_a_restart_into_this_broker(ending):
    with released():
        broker = Broker("--capacity=64MiB")
    with broker, released_job(broker) as job:
        assert is_released(broker)
        job.run("""
            arena = connect(name="old")
            data = np.arange(1 << 20)
            weights = arena.from_array(data)
            arena.publish("w", {"w": data})
            attached = arena.attach("w")["w"]
            with arena.use("numpy"):
                hooked = data + 0
        """)
        held = broker.status().reserved_bytes
        with stopped(job.pid):  # so that only its holdings file can tell the new broker
            broker.kill(ending)
            broker.start()
            assert not is_released(broker)
            status = broker.status()
            assert ([each.state for each in status.clients], status.reserved_bytes) == (
                ["absent"],
                held,
            )
        job.run("grown = arena.zeros(16 << 20, 'uint8')")
        assert job.run(
            "all((each == data).all() for each in (weights.read(), attached.read(), hooked))"
        )
        status = broker.status()
        assert [(each.name, each.state) for each in status.clients] == [("old", "open")]
        assert status.reserved_bytes >= held + 14 * MIB
        assert job.finish() == 0
        eventually(lambda: not broker.status().reserved_bytes)
