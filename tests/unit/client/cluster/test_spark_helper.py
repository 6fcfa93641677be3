"""The PySpark helper, given a task context by hand. tests/deploy runs it under real Spark."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import arena_client as ac
from arena_client.spark import attach_or_publish, task_arena
from tests.support.brokers import Broker, eventually

WEIGHTS = {"w": np.arange(1000, dtype="float32")}


def task(*gpus):
    return SimpleNamespace(
        stageId=lambda: 3,
        partitionId=lambda: 7,
        attemptNumber=lambda: 1,
        resources=lambda: {"gpu": SimpleNamespace(addresses=list(gpus))} if gpus else {},
    )


@pytest.fixture(scope="module")
def host():
    with Broker() as broker:
        yield broker


def holds_only_buffers(broker):
    status = broker.status()
    return not status.clients and status.reserved_bytes == status.published_bytes


def test_importing_it_leaves_pyspark_alone_and_it_refuses_to_run_outside_a_task():
    code = "import sys, arena_client.spark as s; print('pyspark' in sys.modules); s.task_arena()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "False\n"
    assert "works only in a Spark task" in done.stderr


@pytest.mark.standin
@pytest.mark.parametrize(("address", "served_by"), [("{1}", 1), ("1", 0)])
def test_the_arena_is_on_the_assigned_gpu(node, address, served_by):
    code = f"""
from arena_client.spark import task_arena
from tests.unit.client.cluster.test_spark_helper import task
print(task_arena(task({address.format(node.uuid(0), node.uuid(1))!r}), timeout=60).address)
"""
    done = node.run(code, CUDA_VISIBLE_DEVICES="1,0", LOCAL_RANK=str(served_by))
    assert done.stdout.strip() == node.sockets[served_by], done.stderr


def test_a_task_with_two_gpus_must_choose():
    with pytest.raises(ac.ArenaError, match="GPUs 0, 1; choose one"):
        task_arena(task("0", "1"))


def test_a_sidecars_socket_goes_before_the_assignment(host, monkeypatch):
    monkeypatch.setenv("ARENA_BROKER_SOCKET", str(host.socket))
    with task_arena(task("GPU-of-the-pod"), timeout=60) as arena:
        assert (arena.address, arena.name) == (str(host.socket), "stage 3 task 7.1")


@pytest.mark.parametrize("ending", ["finished", "failed", "abandoned"])
def test_a_task_leaves_nothing_behind(host, ending):
    kept = []

    def partition():
        with task_arena(task(), address=host.socket, timeout=60) as arena:
            kept.extend(attach_or_publish(arena, "model", lambda: WEIGHTS).values())
            kept.extend([arena.alloc("4MiB"), arena.alloc("4MiB", persistent=True)])
            kept[-1].pin()
            with arena.step():
                yield arena.alloc("4MiB")

    rows = partition()
    kept.append(next(rows))
    assert not holds_only_buffers(host)
    if ending == "finished":
        list(rows)
    elif ending == "failed":
        with pytest.raises(ZeroDivisionError):
            rows.throw(ZeroDivisionError())
    del rows
    assert not any(each.alive for each in kept)
    eventually(lambda: holds_only_buffers(host))


def test_workers_that_ask_at_once_load_once(host):
    workers, loads = 4, []
    together = threading.Barrier(workers)
    arenas = [host.connect() for _ in range(workers)]
    before = [arena.stats().rpcs for arena in arenas]

    def load():
        loads.append(1)
        # Stay in the middle of loading until every worker has asked and been told no.
        eventually(lambda: all(a.stats().rpcs > n + 1 for a, n in zip(arenas, before, strict=True)))
        return WEIGHTS

    def work(arena):
        with arena:
            together.wait()
            return attach_or_publish(arena, "at-once", load)["w"].read()

    with ThreadPoolExecutor(workers) as pool:
        for seen in pool.map(work, arenas):
            np.testing.assert_array_equal(seen, WEIGHTS["w"])
    assert len(loads) == 1


def test_a_waiting_worker_takes_over_from_one_killed_while_loading(host):
    code = f"""
import arena_client as ac
from arena_client.spark import attach_or_publish
attach_or_publish(ac.connect({str(host.socket)!r}, timeout=60), "killed", lambda: input("loading"))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        host.connect() as arena,
        ThreadPoolExecutor() as pool,
        subprocess.Popen([sys.executable, "-c", code], **pipes) as loader,
    ):
        assert loader.stdout.read(7) == b"loading"
        before = arena.stats().rpcs
        waiter = pool.submit(attach_or_publish, arena, "killed", lambda: WEIGHTS)
        eventually(lambda: arena.stats().rpcs > before + 5 or waiter.done())
        assert not waiter.done()
        loader.kill()
        np.testing.assert_array_equal(waiter.result(60)["w"].read(), WEIGHTS["w"])


def test_a_loaders_own_error_reaches_it_and_the_next_may_try(host):
    with host.connect() as arena:
        with pytest.raises(KeyError, match="no such layer"):
            attach_or_publish(arena, "failing", lambda: {}["no such layer"])
        assert list(attach_or_publish(arena, "failing", lambda: WEIGHTS)) == ["w"]
