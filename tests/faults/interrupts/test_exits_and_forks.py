"""Short runs of what `make test-interrupts` repeats a thousand times."""

import pytest

from tests.faults.interrupts.repeats import check_children, check_endings


@pytest.mark.parametrize("name", ["lease", "rpc", "poison", "debug", "run-debug-numpy"])
def test_daemon_threads_that_are_allocating_leave_the_exit_status_alone(host, name):
    check_endings(host, name, 5)


@pytest.mark.parametrize("flags", [None, []], ids=["own-arena", "run"])
def test_children_that_close_their_descriptors_or_open_arenas_are_unharmed(host, flags):
    check_children(host, flags, 8)


def test_a_child_starts_with_no_thread_of_grpc_and_the_parent_carries_on(job, mode):
    assert job.run(f"""
        arena, counts = connect(mode={mode!r}), []
        x = arena.from_array(np.arange(9))
        for _ in range(10):
            arena.alloc("4MiB").free(), arena.trim()
            if not (child := os.fork()):
                os._exit(len(os.listdir("/proc/self/task")))
            counts.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        counts, x.read().tolist()
    """) == ([1] * 10, list(range(9)))


def test_a_fork_straight_after_a_close_waits_for_grpc_to_stop(job):
    assert not job.run("""
        from arena_client.transport.forks import _grpc_thread_states
        running = []
        os.register_at_fork(after_in_parent=lambda: running.extend(_grpc_thread_states()))
        for _ in range(50):
            connect().close()
            os.waitpid(os.fork() or os._exit(0), 0)
        running
    """)
