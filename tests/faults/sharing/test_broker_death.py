"""A broker that is killed, stopped, restarted or told to drain."""

import logging
import signal
import threading
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import arena_client as ac
from arena_client.buffers import publishing
from arena_client.transport.channel import Channel
from arena_client.transport.errors import NoAnswerError
from tests.faults.sharing.conftest import (
    MIB,
    await_loss,
    on,
    on_descriptors,
    on_host,
    reserved,
    restart,
    states,
)
from tests.support.brokers import eventually
from tests.support.processes import stopped

DATA = np.arange(MIB, dtype="int32")  # 4 MiB
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING


def health(broker):
    stub = health_pb2_grpc.HealthStub(broker.channel)
    return stub.Check(health_pb2.HealthCheckRequest(), timeout=30).status


def impatient(arena):
    arena._runtime.session.timeout = 0.2  # opening it may take longer than that on a busy machine
    return arena


def once(monkeypatch, owner, name, before):
    """Call ``before`` ahead of the next call of a function."""
    original = getattr(owner, name)

    def patched(*arguments):
        monkeypatch.setattr(owner, name, original)
        before()
        return original(*arguments)

    monkeypatch.setattr(owner, name, patched)


@on_descriptors
def test_a_leased_client_trains_on_and_then_reconnects(start_broker, connect, caplog):
    broker = start_broker()
    arena = connect(broker, name="trainer", quota="32MiB", poison=True)
    weights = arena.from_array(DATA, persistent=True)
    arena.reserve("8MiB")
    arena.publish("w", {"w": DATA})
    attached = arena.attach("w")["w"]
    held = reserved(broker)
    broker.kill()
    await_loss(arena)

    for step in range(5):
        with arena.step():
            assert np.array_equal(arena.from_array(DATA + step).read(), weights.read() + step)
    impatient(arena)
    for needs_broker in (
        lambda: arena.alloc("16MiB"),
        lambda: arena.attach("w"),
        lambda: arena.publish("w", {}),
        lambda: arena.unpublish("w"),
        broker.connect,
    ):
        with pytest.raises(ac.BrokerUnavailableError):
            needs_broker()
    assert "carries on within the memory that it holds" in caplog.text

    arena._runtime.session.timeout = 60
    broker.start()
    grown = arena.alloc("16MiB")
    (client,) = broker.status().clients
    assert (client.name, client.state, client.quota) == ("trainer", "open", 32 * MIB)
    assert client.stats.step == 5
    assert reserved(broker) > held
    with pytest.raises(KeyError):  # the name is lost, and what was attached is not
        arena.attach("w")
    assert np.array_equal(attached.read(), DATA)
    assert np.array_equal(weights.read(), DATA)
    assert grown.alive
    arena.close()
    eventually(lambda: not reserved(broker))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@on_descriptors
def test_a_stopped_survivor_is_counted_through_restarts(start_broker, connect, start_job):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.05")
    survivor, victim = start_job(broker), start_job(broker)
    survivor.run("arena = connect(name='survivor'); x = arena.empty(10 << 20, 'i4'); x.fill(7)")
    victim.run("arena = connect(name='victim'); x = arena.alloc('8MiB')")
    with stopped(survivor.pid), stopped(victim.pid):
        restart(broker)
        restart(broker)
        assert list(states(broker).values()) == ["absent"] * 2
        newcomer = connect(broker)
        with pytest.raises(ac.OutOfMemoryError, match="survivor"):
            newcomer.alloc("20MiB")
        victim.kill()
        eventually(lambda: reserved(broker) == 40 * MIB)
        assert newcomer.alloc("20MiB").alive
    eventually(lambda: states(broker).get("survivor") == "open")
    assert survivor.run("bool((x.read() == 7).all())")
    survivor.kill()
    eventually(lambda: reserved(broker) == 20 * MIB)


@on_host
def test_a_restart_needs_no_clean_up(start_broker, connect, start_job):
    broker = start_broker()
    job, arena = start_job(broker), connect(broker)
    job.run("arena = connect(); x = arena.alloc('8MiB')")
    arena.alloc("8MiB").free()
    broker.kill()
    job.kill()
    assert arena.trim() == 8 * MIB
    broker.start()
    eventually(lambda: list(states(broker).values()) == ["open"] and not reserved(broker))
    arena.close()
    eventually(lambda: not list(broker.directory.glob("*.held/*")))


@on_host
def test_a_resume_that_is_given_up_half_way_loses_no_holdings(start_broker, connect, monkeypatch):
    broker = start_broker()
    arena = connect(broker, name="slow")
    x, seen, gave_up = arena.from_array(DATA), [], threading.Event()

    def give_up():
        once(monkeypatch, Channel, "__init__", look)
        raise NoAnswerError("as if the client had been stopped past its deadline")

    def look():
        try:
            eventually(lambda: "open" not in states(broker).values())
            seen.append(reserved(broker))
        finally:
            gave_up.set()

    once(monkeypatch, Channel, "fetch", give_up)
    restart(broker)
    assert gave_up.wait(60)
    assert seen == [4 * MIB]
    eventually(lambda: states(broker) == {"slow": "open"})
    assert np.array_equal(x.read(), DATA)


@on_descriptors
def test_a_broker_killed_between_a_grant_and_its_fetch(start_broker, connect, monkeypatch):
    broker = start_broker()
    arena = connect(broker)
    once(monkeypatch, Channel, "fetch", lambda: restart(broker))
    x = arena.from_array(DATA)
    assert np.array_equal(x.read(), DATA)
    eventually(lambda: reserved(broker) == 4 * MIB)


@on_host
def test_a_broker_replaced_in_the_middle_of_a_publish(start_broker, connect, monkeypatch):
    broker = start_broker()
    arena = connect(broker, name="writer")

    def replace():
        restart(broker)
        eventually(lambda: states(broker) == {"writer": "open"})

    once(monkeypatch, publishing, "_copy", replace)
    with pytest.raises(ac.BrokerUnavailableError):
        arena.publish("w", {"w": DATA})
    with pytest.raises(KeyError):
        arena.attach("w")
    eventually(lambda: not reserved(broker))
    arena.publish("w", {"w": DATA})
    assert np.array_equal(arena.attach("w")["w"].read(), DATA)


@on_host
def test_a_close_during_a_reconnect(start_broker, connect, monkeypatch):
    broker = start_broker()
    arena = connect(broker, name="leaving")
    view, spare = arena.from_array(DATA).numpy(), arena.alloc("8MiB")
    closing = threading.Thread(target=arena.close)

    def close():
        closing.start()
        eventually(lambda: not spare.alive)

    once(monkeypatch, Channel, "fetch", close)
    restart(broker)
    eventually(lambda: states(broker) == {"leaving": "closed"} and reserved(broker) == 4 * MIB)
    closing.join()
    assert np.array_equal(view, DATA)
    del view
    eventually(lambda: not states(broker) and not reserved(broker))


@on("cuda-fd")
def test_a_new_broker_with_other_handles_still_counts_a_survivor(start_broker, connect):
    broker = start_broker()
    arena = connect(broker, name="old")
    x = arena.from_array(DATA)
    broker.flags.append("--handles=ipc")
    restart(broker)
    with pytest.raises(ac.BrokerUnavailableError, match="kind of handle"):
        arena.alloc("8MiB")
    assert (states(broker), reserved(broker)) == ({"old": "open"}, 4 * MIB)
    assert np.array_equal(x.read(), DATA)


@pytest.mark.parametrize(
    ("backend", "mode"), [("host", "rpc"), ("cuda-fd", "rpc"), ("cuda-ipc", "lease")]
)
def test_what_a_restart_loses_is_an_error(start_broker, connect, backend, mode):
    broker = start_broker()
    arena = connect(broker, mode=mode)
    x = arena.from_array(DATA)
    arena.publish("w", {"w": DATA})
    attached = arena.attach("w")["w"]
    view = x.numpy() if backend == "host" else None
    restart(broker)
    eventually(lambda: not x.alive)
    for use in (x.read, attached.read, arena.reset, arena.stats, lambda: arena.alloc(8)):
        with pytest.raises(ac.BrokerUnavailableError, match="has gone away"):
            use()
    if view is not None:  # it never faults, and stays in the budget
        assert np.array_equal(view, DATA)
        assert reserved(broker) >= 4 * MIB
    del view
    eventually(lambda: not reserved(broker))
    assert np.array_equal(connect(broker, mode=mode).from_array(DATA).read(), DATA)


@on_host
def test_a_stopped_broker_is_an_error_within_the_deadline(start_broker, connect):
    broker = start_broker("--trim-wait=0")
    arena, remote = connect(broker), connect(broker, mode="rpc")
    x = arena.from_array(DATA)
    arena.publish("w", {"w": DATA})
    attached = arena.attach("w")
    arena.unpublish("w")
    arena.alloc("8MiB").free()
    impatient(arena), impatient(remote)
    with stopped(broker.process.pid):
        del attached
        arena.trim()
        for needs_broker in (
            lambda: arena.alloc("2MiB"),
            lambda: arena.publish("w", {}),
            lambda: remote.alloc(8),
            lambda: broker.connect(timeout=0.2),
        ):
            with pytest.raises(ac.BrokerUnavailableError, match="did not answer in time"):
                needs_broker()
        assert np.array_equal(x.read(), DATA)
    arena._runtime.session.timeout = 60
    y = arena.alloc("2MiB")
    # Whichever of those calls the broker went on to carry out, it counts only what is held.
    eventually(lambda: reserved(broker) == x.nbytes + y.nbytes)


@on_host
def test_sigterm_reports_not_serving_and_drains(start_broker, connect):
    broker = start_broker("--drain=150")
    arena = connect(broker, mode="rpc")
    x = arena.from_array(DATA)
    broker.process.send_signal(signal.SIGTERM)
    eventually(lambda: health(broker) == NOT_SERVING)
    with pytest.raises(ac.BrokerUnavailableError, match="stopping"):
        broker.connect()
    assert np.array_equal(x.read(), DATA)
    arena.close()
    assert broker.process.wait(60) == 0


@on_host
def test_the_drain_is_bounded_and_a_publish_waits_for_the_next_broker(start_broker, connect):
    broker = start_broker("--drain=0.5")
    arena = connect(broker)
    x, began = arena.from_array(DATA), time.monotonic()
    publishing = threading.Thread(target=arena.publish, args=("w", {"w": x}))
    broker.process.send_signal(signal.SIGTERM)
    try:
        eventually(lambda: health(broker) == NOT_SERVING)
    except grpc.RpcError:  # on a busy machine it may have gone already
        await_loss(arena)
    publishing.start()
    assert broker.process.wait(60) == 0
    assert time.monotonic() - began >= 0.5
    broker.start()
    publishing.join()
    assert np.array_equal(arena.attach("w")["w"].read(), DATA)
