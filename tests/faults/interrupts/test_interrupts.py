"""Ctrl-C is handled between calls, or in a wait. `make test-interrupts` tries every point."""

import inspect
import pickle
import re

import pytest

import arena_client as ac
from tests.faults.interrupts import calls
from tests.support.brokers import eventually
from tests.support.processes import descriptors, stopped
from tests.support.programs import ROOT, output, python

SWEEP = "-m", "tests.faults.interrupts.sweep"


def test_a_sample_of_points_in_each_call_leaves_nothing_behind():
    names = [name for name in calls.CALLS if name not in ("use_torch", "spawn")]
    assert "left nothing behind" in output(python(*SWEEP, "--sample=5", *names, cwd=ROOT))


def test_the_sweep_uses_every_public_method():
    used = set(re.findall(r"\.(\w+)\(", inspect.getsource(calls)))
    kinds = ac.Arena, ac.Scope, ac.Capture, ac.Storage, ac.AttachedBuffer
    public = {name for kind in kinds for name, each in vars(kind).items() if callable(each)}
    missing = {name for name in public - used if not name.startswith("_")}
    assert missing == {"unpin", "cupy"}  # `with pin()` calls the first, and the second is a view


def test_a_signal_during_the_last_operator_of_a_step_closes_the_step(job, mode):
    job.run(f"""
        arena, x = connect(mode={mode!r}), np.ones((300, 300))
        def train():
            global batch
            while True:
                with arena.step():
                    batch = arena.alloc("1MiB")
                    x @ x
        for _ in range(5):
            interrupted(train, 0.05)
            arena.reset()
            assert not batch.alive
    """)


def test_each_handler_runs_once_after_the_call_and_stays_the_programs_own(job):
    assert job.run("""
        arena, order = connect(), []
        numbers = signal.SIGINT, signal.SIGALRM, signal.SIGTERM
        def handler(number, _):
            order.append(signal.Signals(number).name)
        def hook():
            for number in numbers:
                signal.raise_signal(number)
            order.append("hook")
        x = arena.zeros(9)
        arena.register_host_access_sync(hook)
        for _ in range(2):  # a notebook sets its handler again for each cell
            for number in numbers:
                signal.signal(number, handler)
            x.read()
        time.sleep(1.2)  # no timer is left running
        order, {signal.getsignal(number) for number in numbers} == {handler}
    """) == (["hook", "SIGINT", "SIGALRM", "SIGTERM"] * 2, True)


def test_an_interrupt_is_not_lost_in_the_finalizers_of_what_the_call_drops(job):
    job.run("""
        def opened():
            arena = connect()
            arena._runtime.resources.on_close.append(lambda: signal.raise_signal(signal.SIGINT))
            return arena
        try:
            with opened():
                pass
            raise AssertionError("the interrupt was lost")
        except KeyboardInterrupt:
            pass
    """)


@pytest.mark.parametrize("install", ["setprofile", "settrace"])
def test_an_exception_from_a_profiler_or_a_debugger_waits_for_the_call(host, job, install):
    job.run(f"""
        arena = connect()
        def observer(frame, event, _):
            if event == "call" and frame.f_code.co_name == "give_back":
                raise KeyboardInterrupt
        arena.alloc("8MiB").free()
        try:
            sys.{install}(observer)
            arena.trim()
            raise AssertionError("the exception was lost")
        except KeyboardInterrupt:
            pass
    """)
    assert not host.status().reserved_bytes


def test_a_forked_child_defers_its_own_signals(job):
    assert (
        job.run("""
        connect().close()
        def child():
            arena, order = connect(), []
            x = arena.zeros(9)
            signal.signal(signal.SIGINT, lambda *_: order.append(3))
            arena.register_host_access_sync(lambda: (signal.raise_signal(2), order.append(0)))
            x.read()
            os._exit(order[-1])
        def fork():
            statuses.append(os.waitpid(os.fork() or child(), 0)[1])
        statuses = []
        (thread := threading.Thread(target=fork)).start(), thread.join()
        os.waitstatus_to_exitcode(statuses[0])
    """)
        == 3
    )


WAITS = {
    "a broker": "ac.connect(sys.argv[2] + '.absent', wait=600)",
    "a version": "arena.attach('absent', timeout=600)",
    "a turn": "arena.turn('300MiB').__enter__()",
    "room to resume": "arena.resume()",
}


def test_a_wait_for_others_ends_without_the_time_limit(host, job):
    job.run("arena = connect(); x = arena.alloc('4MiB'); arena.pause()")
    with host.connect() as rival, rival.turn("512MiB"):
        delays = {what: job.run(f"interrupted(lambda: {wait})") for what, wait in WAITS.items()}
        assert max(delays.values()) < 0.95, delays
        eventually(lambda: not any(each.awaited_bytes for each in host.status().clients))
    job.run("arena.resume(); x.fill(1)")


def test_an_array_that_waits_for_its_turn_is_interrupted_by_one_ctrl_c(host, job):
    job.run("""
        from arena_client.runtime.turns import Use
        arena, use = connect(), Use(300 << 20, None)
        arena._runtime.turns.add(use)  # as `run --turns` does
        def work():
            with arena.use("numpy"):
                np.empty(1 << 20)
    """)
    with host.connect() as rival, rival.turn("512MiB"):
        job.run("interrupted(work)")


def test_calls_to_a_stopped_broker_are_interrupted_and_share_one_connection(host, job):
    def sockets():
        pids = job.pid, host.process.pid
        return [sum("socket:" in each for each in descriptors(pid).values()) for pid in pids]

    eventually(lambda: not host.status().clients)
    before = sockets()
    job.run("arena = connect()")
    for _ in range(2):
        with stopped(host.process.pid):
            assert job.run("interrupted(lambda: arena.alloc('4MiB'))") < 30  # the timeout is 60
        job.run("arena.alloc('4MiB').free(); arena.trim()")
        eventually(lambda: not host.status().reserved_bytes)
    job.run("arena.close()")
    eventually(lambda: all(now <= then + 1 for now, then in zip(sockets(), before, strict=True)))


def test_an_interrupt_that_outlasts_a_slow_unmap_leaves_the_budget_true(host, monkeypatch):
    with host.connect() as arena:
        kept = arena.from_array(calls.DATA)
        before, device = arena.stats().reserved_bytes, arena._runtime.device
        for block in [arena.alloc("8MiB") for _ in range(3)]:
            block.free()
        unmap = device.unmap

        def unmap_and_raise(*span):
            monkeypatch.undo()
            unmap(*span)
            raise KeyboardInterrupt

        monkeypatch.setattr(device, "unmap", unmap_and_raise)
        with pytest.raises(KeyboardInterrupt):
            arena.trim()
        arena.trim()
        eventually(lambda: host.status().reserved_bytes == before)
        arena.alloc("24MiB").fill(1)
        assert (kept.read() == calls.DATA).all()


def test_a_wrapped_function_still_looks_like_one():
    assert pickle.loads(pickle.dumps(ac.connect)) is ac.connect
    assert list(inspect.signature(ac.Arena.reserve).parameters) == ["self", "nbytes"]
    assert "Open an arena" in inspect.getdoc(ac.connect)
