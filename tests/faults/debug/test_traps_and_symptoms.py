"""``run --trap``, and what ``run --debug`` makes of printed NaNs, exceptions and crashes."""

import json
import re
import signal
import textwrap
from pathlib import Path

import pytest

from tests.support.programs import run

PRELUDE = """\
import ctypes, faulthandler, os, resource, threading
import numpy as np
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""

# Runs a C function on a thread that has no Python. PyDLL keeps the GIL while it waits.
C_THREAD = """
libc, thread = ctypes.{}(None), ctypes.c_ulong()
address = ctypes.c_void_p(np.ones(64).ctypes.data)  # allocated
libc.pthread_create(ctypes.byref(thread), None, libc.strlen, address); libc.pthread_join(thread, None)  # used
"""  # noqa: E501

TRAPPED = {
    "a later faulthandler": """
        faulthandler.enable()
        values = np.ones(101)  # allocated
        ctypes.memset(values.ctypes.data + 808, 0, 1)  # used
        """,
    "a Python thread": """
        address = np.ones(64).ctypes.data  # allocated
        def work():
            ctypes.string_at(address, 8)  # used
        thread = threading.Thread(target=work); thread.start(); thread.join()
        """,
    "a C thread": C_THREAD.format("CDLL"),
    "a C thread and no GIL to be had": C_THREAD.format("PyDLL"),
    "a forked child": """
        values = np.ones(8)  # allocated
        if not os.fork():
            ctypes.string_at(values.ctypes.data, 65)  # used
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
}


def check(tmp_path, source, *flags):
    """Run a program, and return its result, its findings' lines and its marked lines."""
    source = PRELUDE + textwrap.dedent(source)
    (tmp_path / "job.py").write_text(source)
    done = run(*flags, "--findings=found.json", "job.py", cwd=tmp_path)
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    named = [(each["allocated"][0]["line"], each["used"][0]["line"]) for each in findings]
    lines = list(enumerate(source.splitlines(), 1))
    marked = [[n for n, text in lines if f"# {mark}" in text] for mark in ("allocated", "used")]
    return done, named, list(zip(*marked, strict=True))


@pytest.mark.parametrize("case", TRAPPED)
def test_a_trap_stops_at_the_access(tmp_path, case):
    done, named, marked = check(tmp_path, textwrap.dedent(TRAPPED[case]) + "print('on')", "--trap")
    assert (done.returncode, done.stdout, named) == (3, "", marked), done.stderr


def test_a_suppressed_trap_lets_the_program_go_on(tmp_path):
    (tmp_path / "rules").write_text("use-after-free function=work")
    source = textwrap.dedent(TRAPPED["a Python thread"]) + "print('on')"
    done, named, _ = check(tmp_path, source, "--trap", "--suppress=rules")
    assert (done.returncode, done.stdout, named) == (0, "on\n", []), done.stderr


def test_arrays_past_the_kernels_limit_get_no_trap(tmp_path):
    limit = int(Path("/proc/sys/vm/max_map_count").read_text())
    if limit > 70_000:
        pytest.skip("this kernel allows too many mappings to reach its limit quickly")
    done, named, _ = check(tmp_path, f"kept = [np.ones(1) for _ in range({limit // 2})]", "--trap")
    assert (done.returncode, named) == (0, []), done.stderr
    assert re.search(r"[\d,]+ arrays had poison and guards but no trap", done.stderr)


def test_printed_poison_is_traced_and_other_nans_are_not(tmp_path):
    source = """
        spare = np.empty(8)
        spare[:4] = np.nan
        count = 4
        print(spare[:count], len(spare), spare.shape, spare[: count - 1])
        grid = np.empty((4, 4), np.float32)  # allocated
        scaled = {"grid": grid * 2}  # used
        print(f"{scaled['grid'][1, 2]:.1f}")
        counts = np.empty(4, np.int64)  # allocated
        counts += 3
        print(counts)  # used
        """
    done, named, marked = check(tmp_path, source)
    assert (done.returncode, named) == (3, marked), done.stderr


def test_an_unwritten_array_is_traced_through_pytorch(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        batch = np.empty(64, np.float32)  # allocated
        scaled = torch.from_numpy(batch) * 2  # used
        loss = scaled.sum()
        print(f"loss {loss.item():.3f}")
        """
    done, named, marked = check(tmp_path, source)
    assert (done.returncode, named) == (3, marked), done.stderr


def test_an_index_error_from_an_unwritten_index_is_traced(tmp_path):
    source = """
        index = np.empty(5, np.int32)  # allocated
        np.ones(3)[index]  # used
        """
    done, named, marked = check(tmp_path, source)
    assert (done.returncode, named) == (1, marked), done.stderr


def test_a_crash_prints_the_stack_and_the_allocation(tmp_path):
    source = """
        pointers = np.empty(4, np.uint64)  # allocated
        ctypes.string_at(int(pointers[2]), 8)  # used
        """
    done, named, marked = check(tmp_path, source)
    assert (done.returncode, named) == (-signal.SIGSEGV, marked), done.stderr
    assert f'job.py", line {marked[0][1]} in <module>' in done.stderr


def test_an_abort_reports_an_overrun_that_nothing_had_checked(tmp_path):
    source = """
        values = np.zeros(4)  # allocated
        ctypes.memset(values.ctypes.data, 0, 40)
        os.abort()  # used
        """
    done, named, marked = check(tmp_path, source)
    assert (done.returncode, named) == (-signal.SIGABRT, marked), done.stderr
