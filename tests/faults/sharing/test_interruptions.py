"""Lost answers, Ctrl-C, finalizers and closes at awkward moments."""

import gc
import os
import threading
import time

import numpy as np
import pytest

import arena_client as ac
from arena_client.buffers import publishing
from arena_client.transport.channel import Channel
from arena_client.transport.errors import NoAnswerError
from tests.faults.sharing.conftest import MIB, buffers, on, on_host, reserved
from tests.support.brokers import eventually
from tests.support.processes import descriptors, stopped

DATA = np.arange(MIB, dtype="int32")  # 4 MiB


def lose_next(monkeypatch, wanted, error, *, delivered):
    """Fail the next call of a method, after or before the broker has carried it out."""
    original = Channel.call

    def call(channel, method, *arguments):
        if method != wanted:
            return original(channel, method, *arguments)
        monkeypatch.setattr(Channel, "call", original)
        if delivered:
            original(channel, method, *arguments)
        raise error

    monkeypatch.setattr(Channel, "call", call)


@on_host
@pytest.mark.parametrize("method", ["LeaseSegment", "Attach", "BeginPublish"])
def test_a_grant_whose_answer_is_lost_is_taken_back(small, connect, monkeypatch, method):
    arena = connect(small)
    x = arena.from_array(DATA)
    arena.publish("w", {"w": DATA})
    attached = arena.attach("w")["w"]
    action = {
        "LeaseSegment": lambda: arena.alloc("8MiB"),
        "Attach": lambda: arena.attach("w"),
        "BeginPublish": lambda: arena.publish("w", {"w": DATA}),
    }[method]
    lose_next(monkeypatch, method, KeyboardInterrupt(), delivered=True)
    with pytest.raises(KeyboardInterrupt):
        action()
    eventually(lambda: reserved(small) == 8 * MIB and buffers(small)[0].readers == 1)
    assert np.array_equal(x.read(), DATA)
    assert np.array_equal(attached.read(), DATA)


@on_host
@pytest.mark.parametrize("delivered", [False, True])
def test_a_return_whose_answer_is_lost_ends_exactly_one_hold(
    small, connect, monkeypatch, mode, delivered
):
    arena = connect(small, mode=mode)
    arena.publish("w", {"w": DATA})
    x, first, second = arena.from_array(DATA), arena.attach("w"), arena.attach("w")
    lose_next(monkeypatch, "ReturnSegments", NoAnswerError("lost"), delivered=delivered)
    del first
    arena.trim()
    eventually(lambda: not arena._runtime.session.held.doubtful)
    assert buffers(small)[0].readers == 1
    assert np.array_equal(second["w"].read(), x.read())


@on_host
def test_an_interrupted_close_is_finished_and_spares_raw_views(small, connect):
    def interrupt():
        raise KeyboardInterrupt

    arena = connect(small)
    x, spare = arena.from_array(DATA), arena.alloc("8MiB")
    view = x.numpy()
    arena._runtime.resources.on_close.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        arena.close()
    eventually(lambda: not spare.alive and reserved(small) == 4 * MIB)
    assert np.array_equal(view, DATA)
    del view
    eventually(lambda: not small.status().clients)


@on("host", "cuda-ipc")
def test_a_close_during_a_publish_leaves_the_draft_until_the_copy_ends(small, connect, monkeypatch):
    arena, copy, seen = connect(small), publishing._copy, []

    def close_and_copy(*arguments):
        arena.close()
        seen.append(reserved(small))
        copy(*arguments)

    monkeypatch.setattr(publishing, "_copy", close_and_copy)
    with pytest.raises(ac.ArenaError, match="closed"):
        arena.publish("w", {"w": DATA})
    assert seen == [4 * MIB]
    eventually(lambda: not reserved(small) and not small.status().clients)


@on_host
@pytest.mark.parametrize("action", ["attach", "alloc"])
def test_a_close_between_a_fetch_and_its_mapping_leaves_nothing(
    small, connect, monkeypatch, action
):
    arena, fetch = connect(small), Channel.fetch
    arena.publish("w", {"w": DATA})

    def fetch_and_close(channel, request):
        fds = fetch(channel, request)
        closing = threading.Thread(target=arena.close)
        closing.start()
        closing.join()
        return fds

    monkeypatch.setattr(Channel, "fetch", fetch_and_close)
    with pytest.raises(ac.ArenaError, match="closed"):
        arena.attach("w") if action == "attach" else arena.alloc("8MiB")
    eventually(lambda: not small.status().clients and not arena._runtime.resources.attachments)
    assert reserved(small) == 4 * MIB


@on_host
def test_a_dropped_arena_closes_once_its_storages_have_gone(small, mode):
    def listeners():
        return {each for each in threading.enumerate() if each.name == "arena-listener"}

    def own_files():
        gc.collect()
        return sum("arena-" in each for each in descriptors().values())

    before, files = listeners(), own_files()
    x = small.connect(mode=mode).from_array(DATA)
    gc.collect()
    assert np.array_equal(x.read(), DATA)
    del x
    eventually(lambda: own_files() <= files and listeners() <= before)
    eventually(lambda: not small.status().clients)


@on_host
def test_finalizers_may_run_at_any_point(small, start_job, mode):
    job = start_job(small)
    job.run(f"""
        arena = connect(mode={mode!r})
        arena.publish("w", {{"w": np.arange(9)}})
        class Cycle:
            def __init__(self, *storages):
                self.me, self.storages = self, storages
            def __del__(self):
                self.storages[0].free()
        gc.freeze()
        for turn in range(30):
            gc.set_threshold(1 + turn, 1, 1)
            Cycle(arena.alloc("1MiB"), arena.attach("w")["w"].numpy())
            Cycle(arena.attach("w")["w"])
            assert arena.from_array(arena.attach("w")["w"]).read().tolist() == list(range(9))
            arena.trim()
        gc.collect()
        arena.unpublish("w")
        arena.trim()
    """)
    eventually(lambda: not reserved(small))
    assert job.stderr == ""


@on_host
def test_ctrl_c_at_random_moments_leaves_a_leased_arena_usable(small, start_job):
    job = start_job(small)
    interrupts = job.run("""
        import random
        arena, data, moments = connect(), np.arange(9999), random.Random(5)
        weights = arena.from_array(data)
        arena.publish("w", {"w": data})
        armed, interrupts = False, 0
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(100):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0001, 0.012))
                arena.alloc("2MiB").free()
                arena.attach("w")
                arena.publish("w", {"w": data})
                arena.trim()
                armed = False
            except KeyboardInterrupt:
                armed = False
                interrupts += 1
            assert (arena.attach("w")["w"].read() == weights.read()).all()
        assert (arena.from_array(data).read() == data).all()
        arena.unpublish("w")
        arena.close()
        interrupts
    """)
    assert interrupts > 5
    assert job.finish() == 0
    eventually(lambda: not reserved(small))


@on_host
def test_a_client_stopped_past_its_deadline_carries_on(small, connect, start_job):
    holder, job = connect(small), start_job(small)
    busy = holder.alloc("48MiB")
    holder.alloc("2MiB").free()
    job.run("arena = connect(); arena._runtime.session.terms.trim_wait_seconds = 0")
    job.start("arena._runtime.session.timeout = 1; arena.alloc('18MiB').nbytes")
    eventually(lambda: holder.stats().reserved_bytes == 48 * MIB)  # so the job is waiting
    with stopped(job.pid):
        time.sleep(2.5)
        busy.free()
        holder.trim()
    assert job.result() == 18 * MIB


@on_host
def test_running_out_of_descriptors_is_a_clear_error(small, start_job):
    job = start_job(small)
    with pytest.raises(ac.ArenaError, match="ulimit"):
        job.run("""
            import resource
            arena = connect()
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            arena.alloc(8).free(); arena.trim()
            os.close(lowest_free := os.dup(0))
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
            arena.alloc("8MiB")
        """)
    assert reserved(small) == 0
    assert job.run("resource.setrlimit(resource.RLIMIT_NOFILE, limits); arena.alloc(8).alive")


@on_host
def test_a_private_broker_goes_with_its_caller_though_a_child_lives_on(small, start_job):
    job = start_job(small)
    address = job.run("""
        arena = ac.spawn("host", "64MiB")
        if not os.fork():
            time.sleep(600)
        arena.address
    """)
    assert os.path.exists(address)
    job.kill()
    eventually(lambda: not os.path.exists(os.path.dirname(address)))
