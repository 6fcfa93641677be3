"""The PyTorch hook serves until the process ends."""


def test_finalizers_and_exit_handlers_allocate(run_case, run_mode):
    done = run_case("exit_cases:finalizer", run_mode)
    assert f"handler {16 << 20}" in done.stdout
    assert f"flushed [0.0, 1.0, 2.0, 3.0] {64 << 20}" in done.stdout


def test_shutdown_waits_for_a_daemon_thread_to_leave_the_hook(run_case):
    assert "observed" in run_case("exit_cases:daemon_thread_in_the_hook").stdout
