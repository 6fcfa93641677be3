"""publish, attach and unpublish."""

import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import arena_client as ac
from arena_client.buffers import publishing
from tests.faults.sharing.conftest import MIB, buffers, on, on_host, reserved
from tests.support.brokers import eventually
from tests.support.processes import mapped_segments, proportional_bytes


def version(value, nbytes=4 * MIB):
    return {"a": np.full(nbytes // 8, value, "int32"), "b": np.full(nbytes // 8, value, "int32")}


def values(arrays):
    return {int(value) for each in arrays.values() for value in np.unique(each.read())}


def test_arrays_come_back_with_their_dtypes_and_shapes(small, connect, mode):
    writer, reader = connect(small, mode=mode), connect(small, mode=mode)
    given = {
        "matrix": np.arange(12.0).reshape(3, 4),
        "strided": np.arange(20, dtype="int16")[::3],
        "half": np.ones(5, ml_dtypes.bfloat16),
        "scalar": np.float32(7),
        "empty": np.zeros((0, 3), "uint8"),
    }
    writer.publish("w", {**given, "storage": writer.from_array(given["matrix"])})
    found = reader.attach("w")
    assert list(found) == [*given, "storage"]
    for key, expected in {**given, "storage": given["matrix"]}.items():
        np.testing.assert_array_equal(found[key].read(), expected, strict=True)


@on_host
def test_publish_follows_writes_that_are_pending_on_a_host_stream(small, connect, mode):
    arena = connect(small, mode=mode)
    x, stream, go = arena.zeros(100, "int32"), arena.new_stream(), threading.Event()
    view = x.numpy()
    stream.launch(lambda: (go.wait(), view.fill(9)))
    threading.Timer(0.1, go.set).start()
    arena.publish("w", {"x": x, "view": view})
    assert values(arena.attach("w")) == {9}


@on("cuda-fd", "cuda-ipc")
def test_publish_follows_writes_that_are_pending_on_a_cuda_stream(small, connect, mode):
    arena = connect(small, mode=mode)
    x, stream = arena.zeros(100, "int8"), arena.new_stream()
    x.read()
    arena._runtime.device.fill(
        x.ptr, x.nbytes, b"\x09", stream.handle
    )  # a kernel that the arena never saw
    arena.publish("w", {"x": x})
    assert values(arena.attach("w")) == {9}


def test_attached_arrays_are_read_only(small, connect, backend):
    arena = connect(small)
    arena.publish("w", version(1))
    found = arena.attach("w")
    a = found["a"]
    for write in (lambda: a.fill(2), lambda: a.write([2]), lambda: a.copy_from(found["b"])):
        with pytest.raises(ValueError, match="read-only"):
            write()
    if backend == "host":
        with pytest.raises(ValueError, match="read-only"):
            a.numpy()[0] = 2
    assert values(found) == {1}


@on_host
def test_four_processes_share_one_copy(small, connect, start_job):
    jobs = [start_job(small) for _ in range(4)]
    connect(small).publish("w", version(1, 48 * MIB))
    for job in jobs:
        job.start("w = connect().attach('w'); sum(int(x.numpy().sum()) for x in w.values())")
    assert [job.result() for job in jobs] == [12 * MIB] * 4
    assert reserved(small) == 48 * MIB
    assert buffers(small)[0].readers == 4
    assert len({inode for job in jobs for inode in mapped_segments(job.pid)}) == 1
    assert sum(proportional_bytes(job.pid) for job in jobs) == pytest.approx(48 * MIB, rel=0.01)


def test_a_killed_trainer_restarts_from_its_weights(small, connect, start_job):
    trainer = start_job(small)
    trainer.run("""
        arena = connect()
        weights = arena.from_array(np.arange(1000.0), persistent=True)
        arena.publish("run", {"weights": weights, "step": 41})
    """)
    trainer.kill()
    eventually(lambda: not small.status().clients)
    arena = connect(small)
    saved = arena.attach("run")
    weights = arena.from_array(saved["weights"], persistent=True)
    assert saved["step"].read() == 41
    assert np.array_equal(weights.read(), np.arange(1000.0))


def test_a_reader_keeps_the_old_version_until_it_lets_go(small, connect, mode):
    writer, reader = connect(small), connect(small, mode=mode)
    writer.publish("w", version(1))
    old = reader.attach("w")
    writer.publish("w", version(2))
    assert (values(old), values(reader.attach("w"))) == ({1}, {2})
    assert reserved(small) == 8 * MIB
    del old["a"]
    reader.trim()
    assert reserved(small) == 8 * MIB
    del old
    eventually(lambda: reserved(small) == 4 * MIB)


@on_host
def test_a_raw_view_outlasts_the_name_and_the_arena(small, connect, mode):
    arena = connect(small, mode=mode)
    arena.publish("w", version(1))
    found = arena.attach("w")
    view = found["a"].numpy()
    arena.unpublish("w")
    with pytest.raises(KeyError, match="no buffer is published as 'w'"):
        arena.attach("w")
    arena.close()
    assert not found["a"].alive
    assert (view == 1).all()
    assert reserved(small) == 4 * MIB
    del view
    eventually(lambda: not reserved(small) and not small.status().clients)


@on_host
def test_no_step_or_reset_takes_an_attached_array(small, connect, mode):
    arena = connect(small, mode=mode)
    arena.publish("w", version(1))
    with arena.step():
        found = arena.attach("w")
    arena.reset()
    assert values(found) == {1}


@on_host
def test_a_reader_never_sees_a_mixture_of_versions(small, connect):
    writer, reader = connect(small), connect(small)
    writer.publish("w", version(0, 1024))
    publishing = threading.Thread(
        target=lambda: [writer.publish("w", version(n, 1024)) for n in range(1, 60)]
    )
    publishing.start()
    seen = []
    while not seen or seen[-1] != 59:
        (value,) = values(reader.attach("w"))
        seen.append(value)
    publishing.join()
    assert seen == sorted(seen)


def test_a_publisher_killed_half_way_leaves_the_previous_version(small, connect, start_job):
    arena, job = connect(small), start_job(small)
    arena.publish("w", version(1))
    job.start("""
        copy = ac.buffers.publishing._copy
        def die_half_way(arena, base, placed):
            copy(arena, base, placed[:1])
            os.kill(os.getpid(), signal.SIGKILL)
        ac.buffers.publishing._copy = die_half_way
        connect().publish("w", {"a": np.full(9, 2), "b": np.full(9, 2)})
    """)
    assert job.process.wait(60) == -9
    eventually(lambda: reserved(small) == 4 * MIB)
    assert values(arena.attach("w")) == {1}


@on_host
@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_publish_that_raises_leaves_the_previous_version(
    small, connect, monkeypatch, mode, failure
):
    def fail(*_):
        raise failure

    arena = connect(small, mode=mode)
    kept = arena.zeros(MIB, "int32")
    arena.publish("w", version(1))
    monkeypatch.setattr(publishing, "_copy", fail)
    with pytest.raises(failure):
        arena.publish("w", version(2))
    eventually(lambda: reserved(small) == 8 * MIB)
    assert values(arena.attach("w")) == {1}
    assert not kept.read().any()


@on_host
def test_bad_input_is_refused_and_changes_nothing(small, connect):
    arena = connect(small)
    arena.publish("w", version(1))
    dead = arena.alloc(16)
    dead.free()
    arena.trim()
    for name, contents, error in [
        ("", version(2), ValueError),
        ("w" * 256, version(2), ValueError),
        (7, version(2), TypeError),
        ("w", [np.zeros(3)], TypeError),
        ("w", {1: np.zeros(3)}, TypeError),
        ("w", {"a": np.array(["text"])}, TypeError),
        ("w", {"a": np.zeros(3), "b": dead}, ac.UseAfterFreeError),
    ]:
        with pytest.raises(error):
            arena.publish(name, contents)
    with pytest.raises(KeyError):
        arena.unpublish("other")
    assert values(arena.attach("w")) == {1}
    assert reserved(small) == 4 * MIB


@on_host
def test_an_empty_set_can_be_published(small, connect):
    arena = connect(small)
    arena.publish("w", {})
    assert arena.attach("w") == {}
    eventually(lambda: not buffers(small)[0].readers)


@on_host
def test_buffers_count_against_the_budget_and_not_the_quota(start_broker, connect, mode):
    broker = start_broker("--capacity=64MiB", "--trim-wait=0.05")
    arena = connect(broker, mode=mode, quota="32MiB")
    arena.alloc("32MiB").free()  # its own idle memory must make way too
    arena.publish("w", version(1, 40 * MIB))
    with pytest.raises(ac.OutOfMemoryError, match="buffer 'w'"):
        arena.alloc("30MiB")
    with pytest.raises(ac.OutOfMemoryError):  # both versions exist for a moment
        arena.publish("w", version(2, 40 * MIB))
    assert values(arena.attach("w")) == {1}
    arena.unpublish("w")
    eventually(lambda: not reserved(broker))
    assert arena.alloc("30MiB").alive


@on_host
def test_buffers_are_listed_and_removed_from_the_command_line(small, connect):
    def command(*words):
        line = [sys.executable, "-m", "arena_cli", "buffers", *words, f"--socket={small.socket}"]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout

    arena = connect(small)
    arena.publish("llama-weights", version(1))
    found = arena.attach("llama-weights")
    assert "llama-weights" in command()
    command("--remove", "llama-weights")
    assert not buffers(small)
    assert values(found) == {1}


@on("cuda-fd")
def test_an_attachment_dropped_during_a_capture_is_unmapped_after_it(small, connect):
    arena = connect(small)
    arena.publish("w", version(1))
    found = arena.attach("w")
    device, stream = arena._runtime.device, arena.stream.handle
    with device.context.bound() as driver:
        relaxed = driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver("cuStreamBeginCapture", stream, relaxed)
        try:
            del found
            trimming = threading.Thread(target=arena.trim)
            trimming.start()
            trimming.join(20)
            assert not trimming.is_alive()
            assert buffers(small)[0].readers == 1
        finally:
            driver("cuGraphDestroy", driver("cuStreamEndCapture", stream))
    eventually(lambda: not buffers(small)[0].readers)


@on_host
def test_a_write_that_kills_the_process_names_the_buffer(small, start_job):
    job = start_job(small)
    job.start("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        arena = connect()
        for name in ("earlier", "policy", "later"):
            arena.publish(name, {"a": np.zeros(9)})
        arena.attach("earlier"), arena.trim()
        w, later = arena.attach("policy"), arena.attach("later")
        arena.publish("policy", {"a": np.ones(9)}), w.refresh()
        ctypes.memset(w["a"].ptr, 0, 1)
    """)
    assert job.process.wait(60) == -signal.SIGSEGV
    assert job.stderr.count("named buffer") == 1
    assert "wrote to the named buffer 'policy', which is attached read-only" in job.stderr
