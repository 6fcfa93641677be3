"""What happens when something goes wrong around a pause."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import arena_client as ac
from arena_core import spill
from tests.faults.sharing.conftest import MIB, await_loss, on_descriptors, on_host, reserved
from tests.support.brokers import eventually
from tests.support.programs import python

DATA = np.arange(MIB, dtype="int32")


def spilled(broker):
    return broker.status().spilled_bytes


def descriptors():
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.append(os.readlink(f"/proc/self/fd/{name}"))
    return found


@on_descriptors
def test_a_resume_is_whole_or_waits(small, connect):
    arena, neighbour = connect(small), connect(small, name="neighbour")
    blocks = [arena.from_array(DATA) for _ in range(8)]
    arena.pause()
    hog = neighbour.alloc(48 * MIB)
    with pytest.raises(TimeoutError, match="neighbour"):
        arena.resume(timeout=0)
    assert reserved(small) == 48 * MIB and "paused" in repr(arena)
    waiter = threading.Thread(target=arena.resume)
    waiter.start()
    eventually(lambda: any(each.awaited_bytes for each in small.status().clients))
    hog.free()
    waiter.join()
    assert all(np.array_equal(each.read(), DATA) for each in blocks)


@on_descriptors
@pytest.mark.parametrize("step", ["map", "write"])
@pytest.mark.parametrize("error", [ac.DeviceError, KeyboardInterrupt])
def test_a_resume_that_fails_partway_returns_everything(small, connect, monkeypatch, step, error):
    arena = connect(small, poison=True)
    blocks = [(arena.from_array(DATA), arena.alloc(1))[0] for _ in range(3)]
    blocks[1].free()
    arena.pause()
    device, calls = arena._runtime.device, []
    real = getattr(device, step)

    def fails_the_second_time(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise error("injected")
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(error, match="injected"):
        patch.setattr(device, step, fails_the_second_time)
        arena.resume()
    eventually(lambda: reserved(small) == small.status().claimed_bytes == 0)
    with pytest.raises(ac.PausedError):
        blocks[0].read()
    arena.resume()
    assert all(np.array_equal(each.read(), DATA) for each in blocks[::2])


@on_host
def test_the_copy_goes_to_an_unlinked_file_within_the_capacity(start_broker, connect, tmp_path):
    broker = start_broker(f"--spill-dir={tmp_path}", "--spill-capacity=6MiB")
    arena = connect(broker)
    x = arena.from_array(DATA)

    def files():
        return [each for each in descriptors() if each.startswith(str(tmp_path))]

    with arena.paused():
        assert len(files()) == 1 and not os.listdir(tmp_path)
        if not (child := os.fork()):
            os._exit(len(files()))
        assert os.waitpid(child, 0)[1] == 0
    y = arena.from_array(DATA)
    with pytest.raises(ac.OutOfMemoryError, match="spill"):
        arena.pause()
    y.free()
    tmp_path.rmdir()
    with pytest.raises(ac.ArenaError, match=f"{tmp_path}: No such file"):
        arena.pause()
    assert np.array_equal(x.read(), DATA) and arena.alloc(1).alive
    assert not files() and spilled(broker) == 0


@on_host
def test_with_no_memory_for_the_copy_the_arena_carries_on(small, connect, monkeypatch):
    arena = connect(small)
    x = arena.from_array(DATA)
    monkeypatch.setattr(spill, "system_memory", lambda: (MIB, 64 * MIB))
    with pytest.raises(ac.OutOfMemoryError, match=r"only 1(\.0)? MiB is available"):
        arena.pause()
    assert np.array_equal(x.read(), DATA) and arena.alloc(1).alive and spilled(small) == 0


@on_descriptors
def test_the_copy_outlives_the_broker(start_broker, connect):
    broker = start_broker()
    arena = connect(broker)
    x = arena.from_array(DATA)
    arena.pause()
    broker.kill()
    await_loss(arena)
    with pytest.raises(ac.BrokerUnavailableError):
        arena.resume(timeout=0)
    waiter = threading.Thread(target=arena.resume)
    waiter.start()
    broker.start()
    waiter.join()
    assert np.array_equal(x.read(), DATA)
    assert (reserved(broker), spilled(broker)) == (4 * MIB, 0)


@on_descriptors
def test_closing_ends_a_pause_and_a_wait_to_resume(small, connect):
    arena, neighbour, errors = connect(small, debug=True), connect(small), []
    x = arena.from_array(DATA)
    arena.pause()
    hog = neighbour.alloc(64 * MIB)

    def wait():
        with pytest.raises(ac.ArenaError, match="closed") as caught:
            arena.resume()
        errors.append(caught.value)

    waiter = threading.Thread(target=wait)
    waiter.start()
    eventually(lambda: any(each.awaited_bytes for each in small.status().clients))
    arena.close()
    waiter.join()
    assert errors and hog.alive and not x.alive
    eventually(lambda: spilled(small) == 0 and len(small.status().clients) == 1)


@on_host
def test_arrays_keep_their_values_if_their_arena_is_closed_while_paused(small, connect):
    arena = connect(small)
    view = arena.from_array(DATA).numpy()
    with arena.use("numpy"):
        array = DATA + 1
    arena.pause()
    arena.close()
    assert np.array_equal(view, DATA) and np.array_equal(array, DATA + 1)
    eventually(lambda: not small.status().clients and reserved(small) == 0)


@on_host
def test_numpy_is_refused_memory_while_paused_and_may_free_it(small, connect, caplog):
    arena = connect(small, poison=True)
    with arena.use("numpy"):
        kept, dropped = DATA + 1, DATA + 2
        with arena.paused():
            del dropped
            with pytest.raises(MemoryError):
                np.empty(100)
        assert np.array_equal(kept, DATA + 1)
    assert "the arena is paused" in caplog.text


@contextlib.contextmanager
def forked_reader(array):
    """Yield the pid of a child that compares the array with DATA at the end of the block."""
    wait, go = os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(not np.array_equal(array, DATA))
    try:
        yield child
    finally:
        os.write(go, b".")
        os.close(wait), os.close(go)
        assert os.waitpid(child, 0)[1] == 0


@on_host
def test_a_forked_child_never_reads_zeros_because_of_a_pause(small, connect):
    arena = connect(small)
    with arena.use("numpy"):
        private = DATA.copy()
    with forked_reader(private):
        arena.pause()
    arena.resume()
    shared = arena.from_array(DATA).numpy()
    with forked_reader(shared) as child, pytest.raises(ac.ArenaError, match=f"child {child}"):
        arena.pause()
    with arena.paused():
        assert reserved(small) == 0


@on_host
def test_other_threads_see_their_data_or_an_error(small, connect):
    arena, stop, outcomes = connect(small, poison=True), threading.Event(), set()

    def work():
        while not stop.is_set():
            try:
                outcomes.add(np.array_equal(arena.from_array(DATA[:9999]).read(), DATA[:9999]))
            except ac.PausedError:
                outcomes.add("paused")
                stop.wait(0.001)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        for _ in range(20):
            with arena.paused():
                eventually(lambda: "paused" in outcomes)
        eventually(lambda: True in outcomes)
    finally:
        stop.set()
        worker.join()
    assert outcomes == {True, "paused"}


@on_host
def test_touching_a_raw_view_while_paused_says_why_it_is_fatal(small):
    program = f"""
import resource, arena_client
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
arena = arena_client.connect({str(small.socket)!r}, name="trainer", timeout=60)
view = arena.zeros(4).numpy()
arena.pause()
view[0] = 1
"""
    done = python("-c", program)
    assert done.returncode == -signal.SIGSEGV and "'trainer', which is paused" in done.stderr
