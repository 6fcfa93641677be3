"""Claims: room that is granted in one step, in order of arrival."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import arena_client as ac
from arena_client.arena import runtime_of
from arena_client.transport.deadline import Deadline
from tests.faults.sharing.conftest import MIB, on_host
from tests.support.brokers import eventually


def claims_of(arena):
    return runtime_of(arena).session.claims


def waiting(broker):
    return [client.name for client in broker.status().clients if client.turn == "waiting"]


@contextlib.contextmanager
def room(arena, nbytes, timeout):
    claims_of(arena).enlarge(nbytes, Deadline(timeout))
    yield
    claims_of(arena).release()


def alloc_in_room(arena, nbytes):
    with room(arena, nbytes, None):
        return arena.alloc(nbytes)


@on_host
def test_claimed_room_is_kept_from_others_until_it_is_given_up(start_broker, connect):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.01")
    owner, other = connect(broker, name="owner"), connect(broker, name="other")
    with room(owner, 48 * MIB, 0):
        with pytest.raises(ac.OutOfMemoryError, match=r"owner.* 48 MiB"):
            other.alloc("32MiB")
        with pytest.raises(TimeoutError, match=r"waited 0.05 s .*owner") as refusal:
            claims_of(other).enlarge(32 * MIB, Deadline(0.05))
        assert isinstance(refusal.value, ac.OutOfMemoryError)
        assert waiting(broker) == []
        kept = owner.alloc("16MiB")
        assert broker.status().claimed_bytes == 32 * MIB
    assert other.alloc("48MiB").alive and kept.alive


@on_host
def test_a_waiting_claim_holds_up_no_fork_and_outlives_the_broker(start_broker, connect):
    broker = start_broker("--capacity=64MiB")
    holder, waiter = connect(broker), connect(broker, name="waiter")
    block = holder.alloc("48MiB")
    with ThreadPoolExecutor() as pool:
        granted = pool.submit(alloc_in_room, waiter, 48 * MIB)
        try:
            eventually(lambda: waiting(broker) == ["waiter"])
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            broker.kill()
            broker.start()
            eventually(lambda: waiting(broker) == ["waiter"])
        finally:
            block.free()
        assert granted.result(60).alive


@on_host
def test_a_copy_past_the_spill_capacity_is_refused(start_broker, connect, tmp_path):
    broker = start_broker("--spill-capacity=10MiB", f"--spill-dir={tmp_path}")
    first, second = connect(broker), connect(broker)
    assert claims_of(first).spill_dir == tmp_path
    claims_of(first).report_spilled(8 * MIB)
    with pytest.raises(ac.OutOfMemoryError, match="--spill-capacity of 10 MiB"):
        claims_of(second).report_spilled(4 * MIB)
    broker.kill()
    broker.start()
    eventually(lambda: broker.status().spilled_bytes == 8 * MIB)
    first.close()
    claims_of(second).report_spilled(4 * MIB)
    assert broker.status().spilled_bytes == 4 * MIB
