import gzip
import os
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import pytest

import arena_client as ac
from arena_cli.traces import FREED, Recorder, read_trace
from tests.support.brokers import eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.csv"


@pytest.fixture
def arena(host):
    with host.connect() as arena:
        yield arena


def run_program(host, path, body):
    start = f"""
        import os, signal, arena_client as ac
        from arena_cli.traces import Recorder
        arena = ac.connect({str(host.socket)!r}, timeout=60)
        recorder = Recorder(arena, {str(path)!r})
    """
    program = textwrap.dedent(start) + textwrap.dedent(body)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize("debug", [False, True])
def test_a_recording_agrees_with_the_arena(broker, driver_controls, path, debug):
    with broker.connect(name="job", debug=debug) as arena:
        early = arena.alloc(100, persistent=True)
        with Recorder(arena, path):
            for _ in range(3):
                with arena.step():
                    big = arena.alloc(5 << 20)
                    address = big.ptr
            arena.trim()
            stats = arena.stats()
        trace = read_trace(path)
        assert (trace.addresses[0], trace.addresses[-1]) == (early.ptr, address)
    assert trace.complete
    assert trace.origin == ("job", arena.device, debug, 0)
    assert trace.steps()[1:] == [[(block, 5 << 20), (block, FREED)] for block in (2, 3)]
    assert trace.peak_live_bytes == stats.peak_live_bytes
    assert sum(each.nbytes for each in trace.growth) == stats.reserved_bytes
    assert trace.stacks[trace.sites[-1]][0].source == "big = arena.alloc(5 << 20)"


def test_paths_below_the_working_directory_are_relative(arena, path, monkeypatch):
    monkeypatch.chdir(os.path.dirname(__file__))
    with Recorder(arena, path):
        arena.alloc(1)
    trace = read_trace(path)
    assert trace.stacks[trace.sites[0]][0].file == "test_recorder.py"


@pytest.mark.parametrize("first", ["recorder", "arena"])
def test_each_finding_is_recorded_once_whichever_closes_first(host, path, first):
    arena = host.connect(debug=True)
    recorder = Recorder(arena, path)
    kept = []
    for _ in range(40):
        with arena.step() as step:
            kept.append(step.keep(arena.alloc(1 << 16)))
            stale = arena.alloc(64)
            view = stale.numpy()
    with pytest.raises(ac.UseAfterFreeError):
        stale.read()
    view[3] = 1
    if first == "recorder":
        recorder.close()
    with pytest.raises(ac.CorruptionError):
        arena.close()
    recorder.close()
    trace = read_trace(path)
    assert trace.complete
    assert [each.kind for each in trace.findings] == ["use-after-free", "stale-write", "leak"]
    assert trace.findings[0].places["used"][0].source == "stale.read()"


def test_threads_make_one_consistent_trace(arena, path):
    def work():
        for _ in range(100):
            with arena.step():
                arena.alloc(300).free()

    with Recorder(arena, path):
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = read_trace(path)
    assert (trace.block_count, trace.duration, len(trace.step_ends)) == (400, 800, 400)


def test_memory_is_bounded_in_a_program_with_no_steps(arena, path):
    def peak(allocations):
        tracemalloc.reset_peak()
        for _ in range(allocations):
            arena.alloc(8).free()
        recorder._catch_up()
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        with Recorder(arena, path) as recorder:
            assert peak(60_000) < 8 << 20  # all at once, they would take 25 MiB
    finally:
        tracemalloc.stop()
    assert read_trace(path).block_count == 60_000


def test_an_idle_program_is_flushed(arena, path):
    with Recorder(arena, path):
        arena.alloc(8)
        eventually(lambda: read_trace(path).duration == 2)


@pytest.mark.parametrize("name", ["run.csv", "run.csv.gz"])
def test_a_killed_program_leaves_every_finished_step(host, tmp_path, name):
    body = """
        for _ in range(5):
            with arena.step():
                arena.alloc(64)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_program(host, tmp_path / name, body).returncode == -signal.SIGKILL
    trace = read_trace(tmp_path / name)
    assert (len(trace.step_ends), trace.duration, trace.complete) == (5, 10, False)
    if name.endswith(".gz"):
        assert gzip.decompress((tmp_path / name).read_bytes()).endswith(b"step,,,,,\n")


def test_interrupts_lose_no_event(host, path):
    body = """
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        armed, caught = False, 0
        signal.signal(signal.SIGALRM, interrupt)
        arena.reserve("8MiB")
        signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
        while caught < 30:
            batch = [arena.alloc(8) for _ in range(500)]
            try:
                armed = True
                arena.reset()
                armed = False
            except KeyboardInterrupt:
                armed, caught = False, caught + 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        recorder.close()
        print(arena.stats().allocations)
    """
    done = run_program(host, path, body)
    assert done.returncode == 0, done.stderr
    assert read_trace(path).block_count == int(done.stdout)


def test_a_forked_child_leaves_the_file_alone(host, path):
    body = """
        x = arena.alloc(64)
        release, hold = os.pipe()
        ready, done = os.pipe()
        if not (child := os.fork()):
            os.close(hold)
            os.write(done, b".")
            os.read(release, 1)
            del x
            recorder.close()
            raise SystemExit
        os.read(ready, 1)
        y = arena.alloc(128)
        recorder.close()
        from arena_client.tracing.sink import Sink
        Sink(recorder._sink.path).close()  # the child does not keep it locked
        os.close(hold)
        assert os.waitpid(child, 0)[1] == 0
    """
    done = run_program(host, path, body)
    assert done.returncode == 0, done.stderr
    trace = read_trace(path)
    assert (trace.steps(), trace.complete) == ([[(0, 64), (1, 128)]], True)


def test_a_failed_start_keeps_an_earlier_trace(host, arena, golden, write, caplog):
    path = write(golden.read_bytes())
    with host.connect(mode="rpc") as remote, pytest.raises(ValueError, match="lease mode"):
        Recorder(remote, path)
    Recorder(arena, path).close()  # as when the program has a syntax error
    assert path.read_bytes() == golden.read_bytes()
    assert "keeps its earlier trace" in caplog.text
    with Recorder(arena, path):
        arena.alloc(5)
    assert read_trace(path).steps() == [[(0, 5), (0, FREED)]]


def test_a_file_that_is_not_a_trace_is_never_replaced(arena, write):
    script = write("print('train')\n", "train.py")
    with pytest.raises(ValueError, match=r"train\.py exists and is not a trace"):
        Recorder(arena, script)
    assert script.read_text() == "print('train')\n"


def test_two_recordings_cannot_mix(host, arena, path):
    with Recorder(arena, path), host.connect() as other:
        with pytest.raises(ValueError, match="being recorded to already"):
            Recorder(other, path)
        with pytest.raises(ValueError, match="arena is being recorded already"):
            Recorder(arena, path.with_name("second.csv"))


def test_a_full_disk_stops_the_recording_and_not_the_program(arena, caplog):
    recorder = Recorder(arena, "/dev/full")
    with arena.step():
        arena.alloc(8)
    assert "recording to /dev/full has stopped" in caplog.text
    assert arena._runtime.heap.reports.take_events() == []
    with pytest.raises(OSError, match=r"No space left.*/dev/full"):
        recorder.close()
    recorder.close()
