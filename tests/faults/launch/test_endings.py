"""A finding survives however its process ends, and the summary admits what it missed."""

import signal

import pytest

from tests.support.programs import output

ENDINGS = {
    "os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)": (-signal.SIGTERM, True),
    "os._exit(0)": (3, True),
    "os.abort()": (-signal.SIGABRT, False),
    "ctypes.string_at(8)": (-signal.SIGSEGV, False),
    "os.kill(os.getpid(), signal.SIGKILL)": (-signal.SIGKILL, False),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_finding_is_printed_and_saved_before_the_end(project, ending):
    status, finished = ENDINGS[ending]
    project.write(
        "p.py",
        f"""
        import os, resource, signal, time
        from bugs import *
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        kept = overrun(np.zeros(2))
        overrun(np.zeros(1))
        os.write(2, b"the end")
        {ending}
        """,
    )
    done = project.run(project.joined, "--findings=found.json", "p.py")
    assert done.returncode == status
    assert "overrun: an array of 8 bytes" in done.stderr.partition("the end")[0]
    assert project.document()["finished"] == finished
    sizes = [each["nbytes"] for each in project.findings()]
    assert sizes == ([8] if status == -signal.SIGKILL else [8, 16])  # `kept` needs a final check


def test_an_earlier_runs_findings_are_gone_before_the_program_starts(project):
    project.write("found.json", '{"format": "arena-broker-findings", "findings": [{}]}')
    project.write("p.py", "import os; os.kill(os.getpid(), 9)")
    assert project.run("--findings=found.json", "p.py").returncode == -signal.SIGKILL
    assert (project.findings(), project.document()["finished"]) == ([], False)


def test_sigterm_ends_a_process_that_is_stuck_outside_python(project):
    project.write(
        "p.py",
        """
        import ctypes, os, threading
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        threading.Timer(0.5, os.kill, (os.getpid(), 15)).start()
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
        """,
    )
    assert project.run("--debug", "p.py").returncode == -signal.SIGTERM


def test_sigterm_waits_for_final_checks_that_have_begun(project):
    project.write(
        "p.py",
        """
        import os, signal, sys
        from bugs import *
        kept = overrun(np.zeros(2))
        def terminate(frame, *_):
            if frame.f_code.co_name == "concluded":
                signal.raise_signal(signal.SIGTERM)
        sys.setprofile(terminate)
        os._exit(0)
        """,
    )
    done = project.run(project.joined, "--findings=found.json", "p.py")
    assert done.returncode == -signal.SIGTERM
    assert [each["nbytes"] for each in project.findings()] == [16]


def test_a_programs_own_sigterm_handler_decides(project):
    project.write(
        "p.py",
        """
        import os, signal
        signal.signal(signal.SIGTERM, lambda *_: print("saving a checkpoint"))
        os.kill(os.getpid(), signal.SIGTERM)
        print("carrying on")
        """,
    )
    assert output(project.run("--debug", "p.py")) == "saving a checkpoint\ncarrying on\n"


def test_a_program_with_its_own_arenas_gets_one_summary_and_keeps_none_open(project):
    project.write("numba.py", ""), project.write("jax.py", "")  # only their import is noticed
    project.write(
        "p.py",
        """
        import gc, os, sys, time, jax, numba, arena_client as ac
        from bugs import *
        def use():
            with ac.connect(sys.argv[1]) as arena:
                arena.zeros(16)
        use()
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(60):
            use()
        for _ in range(12):
            ac.connect(sys.argv[1]).alloc(64)  # dropped, and not closed
        deadline = time.monotonic() + 30
        while len(os.listdir("/proc/self/fd")) - before >= 5:
            assert time.monotonic() < deadline, "the arenas are still open"
            gc.collect(), time.sleep(0.05)
        arena = ac.connect(sys.argv[1])
        kept = overrun(arena.zeros(4).numpy())
        """,
    )
    done = project.run(project.joined, "--debug", "p.py", str(project.broker.socket))
    assert done.returncode == 3, done.stderr
    for once in ("overrun:", "1 finding", "the program's 74 own arenas", "poison is on"):
        assert done.stderr.count(once) == 1, done.stderr
    assert "not watched: Numba's own arrays, JAX's own arrays" in done.stderr
