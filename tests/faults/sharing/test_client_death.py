"""A client that is killed, that forks, or that exits without closing."""

import os

import pytest

from tests.faults.sharing.conftest import MIB, on, on_host, reserved
from tests.support.brokers import eventually
from tests.support.processes import descriptors, mapped_segments, segment_files

# `in_child(work)` forks, and gives the text of what the child returns or raises.
IN_CHILD = """
    def in_child(work, leave=os._exit):
        theirs, ours = os.pipe()
        if not (pid := os.fork()):
            try:
                answer = work()
            except Exception as error:
                answer = error
            os.write(ours, repr(answer).encode())
            leave(0)
        os.close(ours)
        assert os.waitpid(pid, 0)[1] == 0
        with open(theirs) as pipe:
            return pipe.read()
"""
FORKS = {
    "os.fork": "os.fork()",
    "a fork in C": "__import__('ctypes').PyDLL(None).fork()",  # it runs none of Python's hooks
}


def fork_a_sleeper(job, fork="os.fork()"):
    return job.run(f"""
        if not (child := {fork}):
            while True:
                time.sleep(60)
        child
    """)


def test_a_killed_client_is_back_in_the_budget(small, start_job, connect, mode):
    job = start_job(small)
    job.run(f"""
        arena = connect(mode={mode!r})
        x = arena.alloc("30MiB"); arena.reserve("30MiB")
        arena.publish("w", {{"w": np.zeros(9)}}); w = arena.attach("w"); arena.unpublish("w")
    """)
    assert reserved(small) > 60 * MIB
    job.kill()
    eventually(lambda: not reserved(small) and not small.status().clients)
    assert connect(small).alloc("64MiB").alive


@on_host
@pytest.mark.parametrize(("mode", "fork"), [("lease", f) for f in FORKS] + [("rpc", "os.fork")])
def test_its_pages_are_really_free_though_a_forked_child_lives_on(
    small, start_job, cleanup, mode, fork
):
    job = start_job(small)
    job.run(f"arena = connect(mode={mode!r}); x = arena.zeros(12 << 20); view = x.numpy()")
    child = fork_a_sleeper(job, FORKS[fork])
    files = [cleanup.enter_context(path.open("rb")) for path in segment_files(small.process.pid)]

    def committed():
        return sum(os.fstat(file.fileno()).st_blocks * 512 for file in files)

    assert committed() == 48 * MIB
    job.kill()
    eventually(lambda: not reserved(small))
    assert committed() == 0
    assert sum(mapped_segments(child).values()) == 48 * MIB  # it is alive, and maps only holes


@on("host", "cuda-fd")
def test_a_forked_child_keeps_no_descriptor_that_pins_memory(small, start_job):
    job = start_job(small)
    job.run("arena = connect(); x = arena.alloc('8MiB')")
    child = fork_a_sleeper(job)

    def pinning(pid):
        return [each for each in descriptors(pid).values() if "arena-" in each]

    assert pinning(job.pid)
    eventually(lambda: not pinning(child))
    job.kill()
    eventually(lambda: not reserved(small))


@on_host
def test_a_client_killed_while_it_waits_for_memory_leaves_nothing(small, start_job, connect):
    holder, job = connect(small), start_job(small)
    busy = holder.alloc("48MiB")
    holder.alloc("2MiB").free()
    job.start("connect().alloc('48MiB')")
    eventually(lambda: holder.stats().reserved_bytes == 48 * MIB)  # so the job is waiting
    job.kill()
    busy.free()
    holder.trim()
    eventually(lambda: not reserved(small) and len(small.status().clients) == 1)


@on_host
def test_an_inherited_arena_is_inert_and_the_child_can_open_its_own(small, start_job, mode):
    job = start_job(small)
    job.run(IN_CHILD)
    job.run(f"""
        arena = connect(mode={mode!r})
        x = arena.from_array(np.arange(4))
        arena.publish("w", {{"w": x}})
        w = arena.attach("w")["w"]
        view = w.numpy()
        def own():
            with connect(mode={mode!r}) as mine:
                return mine.from_array(mine.attach("w")["w"]).read().tolist()
    """)
    uses = "arena.alloc(8)", "arena.reset()", "arena.step().__enter__()", "arena.stats()"
    uses += "arena.trim()", "arena.attach('w')", "arena.publish('w', {})", "arena.unpublish('w')"
    for use in (*uses, "x.read()", "x.fill(0)", "x.numpy()", "w.read()"):
        assert "inert after a fork" in job.run(f"in_child(lambda: {use})"), use
    assert job.run("in_child(lambda: (x.free(), w.free(), arena.close(), x.alive))") == (
        "(None, None, None, False)"
    )
    assert job.run("in_child(view.tolist)") == "[0, 1, 2, 3]"
    assert job.run("in_child(own, leave=sys.exit)") == "[0, 1, 2, 3]"
    assert job.run("x.read().tolist(), arena.alloc('8MiB').alive") == ([0, 1, 2, 3], True)
    assert job.stderr == ""


@on("cuda-fd")
def test_a_forked_child_is_told_that_cuda_needs_spawn(small, start_job):
    job = start_job(small)
    job.run(IN_CHILD)
    job.run("arena = connect(); x = arena.zeros(4)")
    assert "inert after a fork" in job.run("in_child(x.read)")
    assert "start it with spawn" in job.run("in_child(connect)")
    assert job.run("x.read().sum()") == 0


@on_host
def test_forks_during_calls_and_growth_are_clean(small, start_job, mode):
    job = start_job(small)
    job.run(IN_CHILD)
    answers = job.run(f"""
        arena, done = connect(mode={mode!r}), threading.Event()
        arena.zeros(4).read()  # Python cannot fork safely while another thread imports
        def churn():
            while not done.is_set():
                arena.from_array(np.arange(9)).read()
                arena.trim()
        def child():
            links = [os.path.realpath("/proc/self/fd/" + fd) for fd in os.listdir("/proc/self/fd")]
            with connect() as mine:
                return mine.zeros(4).read().size, [each for each in links if "arena-seg" in each]
        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads:
            thread.start()
        answers = {{in_child(child) for _ in range(8)}}
        done.set()
        for thread in threads:
            thread.join()
        answers
    """)
    assert answers == {"(4, [])"}
    assert job.stderr == ""


@on_host
def test_a_dataloader_with_forked_workers_runs_100_epochs_in_silence(small, start_job):
    job = start_job(small)
    total = job.run("""
        import torch
        torch.set_num_threads(1)
        arena = connect()
        arena.publish("data", {"rows": np.arange(32, dtype="float32").reshape(8, 4)})
        rows = arena.attach("data")["rows"].numpy()
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return len(rows)
            def __getitem__(self, index):
                return rows[index].copy()
        loader = torch.utils.data.DataLoader(
            Rows(),
            batch_size=4,
            collate_fn=np.stack,
            num_workers=min(2, len(os.sched_getaffinity(0))),
            multiprocessing_context="fork",
        )
        total = 0
        for epoch in range(100):
            for batch in loader:
                with arena.step():
                    total += int(arena.from_array(batch).torch().sum())
            arena.trim()  # so that every epoch talks to the broker between forks
        total
    """)
    assert total == 100 * sum(range(32))
    assert job.finish() == 0
    assert job.stderr == ""


@on("host", "cuda-fd")
def test_exit_with_arenas_open_or_just_dropped_is_silent(small, start_job):
    job = start_job(small)
    job.run("""
        import atexit
        _ = atexit.register(lambda: closed_late.close())
        closed_late, still_open = connect(), connect(mode="rpc")
        kept = still_open.zeros(9)
        dropped = [connect(mode=mode).zeros(9) for mode in ["lease", "rpc"] * 4]
        _ = atexit.register(dropped.clear)
    """)
    assert job.finish() == 0
    assert job.stderr == ""
    eventually(lambda: not reserved(small) and not small.status().clients)


@on_host
def test_exit_lets_a_listener_finish_what_it_is_doing(small, start_job):
    job = start_job(small)
    job.run("""
        arena, closing = connect(), threading.Event()
        def slowly():
            closing.set()
            time.sleep(0.5)
            os.write(2, b"finished")
        arena._runtime.resources.on_close.append(slowly)
        del arena
        gc.collect()
        closing.wait()
    """)
    assert job.finish() == 0
    assert job.stderr == "finished"
