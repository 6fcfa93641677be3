"""Quotas, and the asking back of idle memory. tests/unit/broker has the choice of capacity."""

import re
import time

import numpy as np
import pytest

import arena_client as ac
from tests.faults.sharing.conftest import MIB, on, on_host, reserved
from tests.support.brokers import eventually
from tests.support.processes import stopped


@on_host
def test_a_quota_has_a_default_and_a_maximum(start_broker, connect):
    broker = start_broker("--capacity=64MiB", "--default-quota=8MiB", "--max-quota=16MiB")
    assert connect(broker).quota == 8 * MIB
    assert connect(broker, quota="16MiB").quota == 16 * MIB
    with pytest.raises(ValueError, match="maximum of 16"):
        connect(broker, quota="17MiB")
    with pytest.raises(ac.OutOfMemoryError, match="grants to one client"):
        connect(broker).publish("w", {"w": np.zeros(17 * MIB, "uint8")})


def test_only_the_client_over_its_quota_fails(small, connect, mode):
    greedy, other = connect(small, mode=mode, quota="8MiB"), connect(small, mode=mode)
    kept = greedy.from_array(np.arange(MIB, dtype="int32"))
    with pytest.raises(ac.OutOfMemoryError) as refusal:
        greedy.alloc("6MiB")
    assert refusal.value.over_quota
    assert refusal.value.limit == 8 * MIB
    assert other.alloc("40MiB").alive
    assert greedy.alloc("2MiB").alive
    assert np.array_equal(kept.read(), np.arange(MIB))


def test_idle_segments_between_live_blocks_are_asked_back(small, connect, mode):
    holder, asker = connect(small, mode=mode), connect(small, mode=mode)
    blocks = [holder.empty(8 * MIB, "uint8") for _ in range(7)]
    for number, block in enumerate(blocks):
        block.fill(number)
    for block in blocks[1::2]:
        block.free()
    assert reserved(small) >= 56 * MIB

    assert asker.alloc("24MiB").alive
    for number in (0, 2, 4, 6):
        assert (blocks[number].read() == number).all()


@on_host
def test_memory_that_is_freed_during_the_wait_is_granted(small, connect, start_job):
    holder, job = connect(small), start_job(small)
    busy, spare = holder.alloc("48MiB"), holder.alloc("2MiB")
    spare.free()
    job.start("arena = connect(); arena.alloc('48MiB').nbytes")
    eventually(lambda: holder.stats().reserved_bytes == 48 * MIB)  # so the job is waiting
    busy.free()
    assert job.result() == 48 * MIB


@on_host
def test_a_refusal_comes_after_a_bounded_wait_and_names_the_holders(start_broker, connect, mode):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.1")
    big, little = connect(broker, name="big"), connect(broker, name="little")
    held = [big.alloc("32MiB"), little.alloc("8MiB")]
    little.publish("weights", {"w": np.zeros(16 * MIB, "uint8")})
    asker, began = connect(broker, mode=mode), time.monotonic()
    with pytest.raises(ac.OutOfMemoryError, match=r"big.*weights.*little") as refusal:
        asker.alloc("16MiB")
    assert time.monotonic() - began >= 0.1
    assert not refusal.value.over_quota
    assert [nbytes // MIB for _, nbytes in refusal.value.holders] == [32, 16, 8]
    assert all(each.alive for each in held)


@on("host", "cuda-ipc")
def test_what_reserve_took_is_never_asked_back(start_broker, connect, mode):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.1")
    holder, asker = connect(broker, mode=mode), connect(broker)
    holder.reserve("40MiB")
    holder.alloc("40MiB").free()
    with pytest.raises(ac.OutOfMemoryError):
        asker.alloc("32MiB")
    assert holder.stats().reserved_bytes == 40 * MIB
    assert holder.trim() == 40 * MIB
    assert asker.alloc("32MiB").alive


@on_host
def test_a_stopped_client_delays_nobody(small, connect, start_job):
    sleeper, idle, asker = start_job(small), connect(small), connect(small)
    sleeper.run("arena = connect(); arena.alloc('24MiB').free()")
    idle.alloc("32MiB").free()
    with stopped(sleeper.pid):
        # Both are asked, and the broker would wait for longer than the call's own deadline.
        began = time.monotonic()
        assert asker.alloc("32MiB").alive
        assert time.monotonic() - began < 30
    assert sleeper.run("arena.zeros(4).read().sum()") == 0


@on_host
def test_a_client_that_never_reads_its_notices_does_not_block_the_broker(
    start_broker, connect, start_job
):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.001")
    sleeper, asker = start_job(broker), connect(broker)
    sleeper.run("arena = connect(); arena.alloc('48MiB').free()")
    source = asker._runtime.engine._source
    with stopped(sleeper.pid):
        for _ in range(400):  # more notices than a socket holds
            with (
                pytest.raises(ac.OutOfMemoryError, match=re.escape(f"pid {sleeper.pid}")),
                source.lease(32 * MIB, 32 * MIB, private=False, wait=True),
            ):
                pass
        assert asker.alloc("8MiB").alive
    eventually(lambda: reserved(broker) == 8 * MIB)


@on_host
def test_three_jobs_with_alternating_peaks_share_less_than_their_sum(small, start_job):
    jobs = [start_job(small) for _ in range(3)]
    for number, job in enumerate(jobs):
        job.start(f"""
            arena = connect()
            weights = arena.from_array(np.full(1000, {number}), persistent=True)
            def peak(value):
                with arena.step():
                    activations = [arena.empty(2 << 20, "int32") for _ in range(5)]
                    for each in activations:
                        each.fill(value)
                    return all((each.read() == value).all() for each in activations)
        """)
    for job in jobs:
        job.result()
    for step in range(9):
        assert jobs[step % 3].run(f"peak({step})")
    peaks = [job.run("arena.stats().peak_live_bytes") for job in jobs]
    assert min(peaks) >= 40 * MIB
    assert sum(peaks) > small.status().capacity
    for number, job in enumerate(jobs):
        assert job.run("weights.read().tolist()") == [number] * 1000


@on_host
def test_256_clients_are_connected_at_once(small, start_job):
    job = start_job(small)
    job.run("""
        import resource
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        blocks = [connect(quota="64KiB").from_array(np.full(9, number)) for number in range(256)]
    """)
    assert len(small.status().clients) == 256
    assert job.run("[int(block.read()[8]) for block in blocks]") == list(range(256))
