"""Version numbers, and waiting for them."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena_client as ac
from arena_broker.buffers.numbering import Numbering
from arena_client.buffers import publishing
from arena_client.transport.channel import Channel
from arena_client.transport.forks import gate
from arena_proto import limits, link_pb2
from tests.faults.sharing.conftest import MIB, buffers, on_host, reserved, restart
from tests.support.brokers import eventually
from tests.support.processes import descriptors, mapped_segments, stopped


def weights(value):
    return {"a": np.full(MIB // 32, value, "int32"), "b": np.full(MIB // 32, value, "int32")}


@pytest.fixture
def name(request):
    """A name that no other test has used on the shared broker, so its versions start at 1."""
    return request.node.name


@pytest.fixture
def waiting(cleanup):
    """Start a call on another thread, and return its future once it is waiting for a version."""
    pool = ThreadPoolExecutor(limits.WATCHES + 1)
    cleanup.callback(pool.shutdown, wait=False)

    def start(arena, call, *arguments, **options):
        before = len(arena._runtime.resources.on_close)
        future = pool.submit(call, *arguments, **options)
        eventually(lambda: len(arena._runtime.resources.on_close) > before or future.done())
        return future

    return start


@on_host
def test_a_thousand_versions_reach_two_readers_whole(start_broker, connect, start_job):
    broker = start_broker()
    writer, readers = connect(broker), [start_job(broker), start_job(broker)]
    for reader in readers:
        reader.start("""
            from arena_client.transport.channel import Channel
            watches, fetch = [], Channel.fetch
            Channel.fetch = lambda self, r: watches.append(r.HasField("watch")) or fetch(self, r)
            arena = connect()
            w = arena.attach("w", timeout=100)
            views, seen = [each.numpy() for each in w.values()], [w.version]
            while w.version < 1000:
                assert all((view == w.version).all() for view in views), "torn"
                seen.append(w.refresh(timeout=100))
            seen, sum(watches), arena.stats().peak_reserved_bytes
        """)
    eventually(lambda: len(broker.status().clients) == 3, 120)
    assert [writer.publish("w", weights(n)) for n in range(1, 1001)] == list(range(1, 1001))
    taken = 0
    for reader in readers:
        seen, watches, own_bytes = reader.result()
        assert seen == sorted(set(seen)) and seen[-1] == 1000
        assert watches <= 2 * len(seen)  # one to wait on, and one that finds the version
        taken += len(seen)
        assert own_bytes == 0
    calls = {each.method: sum(each.counts) for each in broker.status().methods}
    assert calls["Attach"] == taken
    first, second = (mapped_segments(reader.pid) for reader in readers)
    assert first == second and list(first.values()) == [reserved(broker)] == [MIB // 4]


@on_host
def test_a_wait_makes_no_call_and_holds_up_no_fork_or_thread(
    small, connect, waiting, name, monkeypatch
):
    arena = connect(small)
    future = waiting(arena, arena.attach, name, newer_than=2)
    fetches, fetch = [], Channel.fetch
    monkeypatch.setattr(Channel, "fetch", lambda *a: fetches.append(a[1]) or fetch(*a))
    assert gate._inside == []  # what a fork waits for
    assert [arena.publish(name, weights(n)) for n in (1, 2)] == [1, 2]
    arena.publish(f"{name} too", weights(0))
    assert not future.done() and not any(each.HasField("watch") for each in fetches)
    arena.publish(name, weights(3))
    assert future.result(60).version == future.result()["a"].read()[0] == 3


@on_host
def test_the_writer_does_not_wait_for_a_stopped_reader(small, connect, start_job, name):
    arena, reader = connect(small), start_job(small)
    arena.publish(name, weights(1))
    reader.run(f"w = connect().attach({name!r})")
    reader.start("w.refresh(timeout=100), int(w['b'].read()[-1])")
    with stopped(reader.pid):
        for n in range(2, 6):
            arena.publish(name, weights(n))
    assert reader.result() == (5, 5)


@on_host
def test_a_wait_ends_with_its_timeout_or_its_arena_and_leaves_nothing(
    small, connect, waiting, name
):
    arena = connect(small)
    with pytest.raises(TimeoutError, match="nothing is published under that name"):
        arena.attach(name, timeout=0.01)
    arena.publish(name, weights(1))
    before = len(descriptors()), len(descriptors(small.process.pid))
    for _ in range(5):
        with pytest.raises(ac.ArenaError, match=r"no version newer than 4 .* the newest is 1"):
            arena.attach(name, newer_than=4, timeout=0)
    eventually(lambda: len(descriptors(small.process.pid)) <= before[1])
    assert len(descriptors()) <= before[0]
    futures = [waiting(arena, arena.attach, name, newer_than=1) for _ in range(limits.WATCHES)]
    with pytest.raises(ac.ArenaError, match="over the limit of 64"):
        arena.attach(name, newer_than=1, timeout=1)
    arena.close()
    assert all("closed" in str(future.exception(60)) for future in futures)


@on_host
def test_bad_numbers_are_refused(small, connect):
    arena = connect(small)
    for value, error in [(-1, ValueError), (2**64, ValueError), (1.5, TypeError), ("1", TypeError)]:
        with pytest.raises(error, match="newer_than"):
            arena.attach("w", newer_than=value, timeout=0)
        with pytest.raises(error, match="if_version"):
            arena.publish("w", {}, if_version=value)
    for value, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="timeout"):
            arena.attach("w", timeout=value)


@on_host
def test_if_version_lets_one_of_two_writers_win(small, connect, monkeypatch, name):
    arena, rival, copy = connect(small), connect(small), publishing._copy
    with pytest.raises(ac.VersionError, match="is not published, and if_version is 1"):
        arena.publish(name, weights(1), if_version=1)
    assert arena.publish(name, weights(1), if_version=0) == 1

    def be_overtaken(*arguments):
        monkeypatch.setattr(publishing, "_copy", copy)
        assert rival.publish(name, weights(2), if_version=1) == 2

    monkeypatch.setattr(publishing, "_copy", be_overtaken)
    with pytest.raises(ac.VersionError, match="is at version 2, and if_version is 1"):
        arena.publish(name, weights(3), if_version=1)
    assert [each.version for each in buffers(small)] == [2]
    assert reserved(small) == MIB // 4


@on_host
def test_numbers_rise_across_an_unpublish_and_a_restart(start_broker, connect, waiting):
    broker = start_broker()
    arena = connect(broker)
    arena.publish("w", weights(1))
    w = arena.attach("w")
    arena.unpublish("w")
    assert w.refresh() == 1
    assert arena.publish("w", weights(2)) == w.refresh() == 2

    future = waiting(arena, w.refresh, timeout=100)
    restart(broker)
    assert connect(broker).publish("w", weights(3)) == future.result(60) == 3
    assert w["a"].read()[0] == 3
    eventually(lambda: reserved(broker) == MIB // 4)

    future = waiting(arena, arena.attach, "w", newer_than=3)
    os.remove(f"{broker.socket}.versions")
    restart(broker)
    assert connect(broker).publish("w", weights(4)) == future.result(60).version == 1
    assert (w.refresh(), w["a"].read()[0]) == (1, 4)


@on_host
def test_a_wait_fails_if_no_broker_comes_back(start_broker, connect, waiting):
    broker = start_broker()
    arena = connect(broker)
    future = waiting(arena, arena.attach, "w", newer_than=0)
    arena._runtime.session.timeout = 0.1
    broker.kill()
    assert isinstance(future.exception(60), ac.BrokerUnavailableError)


def test_a_forgotten_name_goes_on_above_its_last_number(tmp_path):
    numbering = Numbering(path := tmp_path / "versions", most_names=2)
    assert [numbering.advance(name, 0) for name in "aaabc"] == [1, 2, 3, 1, 1]
    assert [Numbering(path, most_names=2).advance(name, 0) for name in "ca"] == [2, 4]
    path.write_text("damaged")
    assert Numbering(path).advance("a", 0) == 1


@on_host
def test_a_broker_without_versions_is_called_too_old(small, connect, monkeypatch, name):
    def call_without_the_new_fields(*arguments, call=Channel.call):
        reply = call(*arguments)
        for field in {"numbered", "version"} & set(reply.DESCRIPTOR.fields_by_name):
            reply.ClearField(field)
        return reply

    def fetch_without_watches(channel, request, fetch=Channel.fetch):
        return fetch(
            channel, link_pb2.Fetch(segment_id=0) if request.HasField("watch") else request
        )

    arena = connect(small)
    monkeypatch.setattr(Channel, "call", call_without_the_new_fields)
    monkeypatch.setattr(Channel, "fetch", fetch_without_watches)
    assert arena.publish(name, weights(1)) == 0
    w = arena.attach(name)
    assert w.version == 0
    for use in (
        w.refresh,
        lambda: arena.attach(name, newer_than=0),
        lambda: arena.publish(name, weights(2), if_version=1),
        lambda: arena.publish(name, {"nested": weights(2)}),
    ):
        with pytest.raises(ac.ArenaError, match="is too old for"):
            use()
    assert reserved(small) == MIB // 4


@on_host
async def test_aio_waits_take_no_thread_and_can_be_cancelled(small, name):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    async with await ac.aio.connect(small.socket, timeout=60) as arena:
        on_close = list(arena._runtime.resources.on_close)
        first, unwanted = (asyncio.create_task(arena.attach(name, newer_than=n)) for n in (0, 9))
        await asyncio.sleep(0)
        assert await arena.publish(name, {"x": [await arena.zeros(2), "one"]}) == 1
        w = await first
        refreshing = asyncio.create_task(w.refresh(timeout=60))
        await arena.publish(name, {"x": [np.ones(2, "float32"), "two"]})
        assert await refreshing == await w.refresh() == w.version == 2
        assert ((await w["x"][0].read()).tolist(), w["x"][1]) == ([1, 1], "two")
        with pytest.raises(TimeoutError):
            await w.refresh(timeout=0.01)
        unwanted.cancel()
        await asyncio.wait([unwanted])
        assert unwanted.cancelled() and arena._runtime.resources.on_close == on_close
