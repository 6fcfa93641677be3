"""A client in a process of its own, which a test can instruct, stop and kill."""

import contextlib
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.support.brokers import eventually

_SERVE = """
import ast, faulthandler, gc, os, signal, sys, threading, time
from multiprocessing.connection import Connection
import numpy as np
import arena_client as ac

def connect(**options):
    return ac.connect(sys.argv[2], **{"timeout": 60, **options})

faulthandler.register(signal.SIGUSR1)
_pipe = Connection(int(sys.argv[1]))
while _code := _pipe.recv():
    try:
        *_body, _last = ast.parse(_code).body
        if not isinstance(_last, ast.Expr):
            _body, _last = [*_body, _last], None
        exec(compile(ast.Module(_body, []), "<test>", "exec"))
        _pipe.send((None, _last and eval(ast.unparse(_last))))
    except Exception as _error:
        _pipe.send((_error, None))
"""


class Job:
    """Its code has ``connect()``, ``ac`` and ``np``, and keeps its variables between calls."""

    def __init__(self, broker):
        self._pipe, theirs = multiprocessing.connection.Pipe()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), str(broker.socket)],
                env={**broker.env, "OPENBLAS_NUM_THREADS": "1"},
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self.process.pid

    def start(self, code):
        self._pipe.send(textwrap.dedent(code))

    def result(self, timeout=120):
        """Return the value of the code's last expression, or raise what it raised."""
        if not self._pipe.poll(timeout):
            os.killpg(self.pid, signal.SIGUSR1)  # for its stacks
            time.sleep(1)
            raise AssertionError(f"the job hangs\n{self.stderr}")
        try:
            error, value = self._pipe.recv()
        except EOFError:
            raise AssertionError(f"the job died\n{self.stderr}") from None
        if error:
            raise error
        return value

    def run(self, code):
        self.start(code)
        return self.result()

    def finish(self):
        """Let the interpreter exit, and return its status."""
        self._pipe.send(None)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def stderr(self):
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode()

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)  # with whatever it forked
        self.process.wait()
        self._pipe.close()
        self._errors.close()


@contextlib.contextmanager
def stopped(pid):
    def all_stopped():
        tasks = Path(f"/proc/{pid}/task").glob("*/stat")
        return all(task.read_text().rpartition(") ")[2][0] == "T" for task in tasks)

    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(all_stopped)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def descriptors(pid="self"):
    """Return what each of a process's descriptors refers to, by its path in /proc."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            found[path] = os.readlink(path)
    return found


def segment_files(pid):
    return [path for path, target in descriptors(pid).items() if "memfd:arena-segment" in target]


def mapped_segments(pid):
    """Return the bytes of each host segment that a process maps, by inode."""
    sizes = {}
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        if b"memfd:arena-segment" in line:
            span, _, _, _, inode = line.split()[:5]
            begin, end = (int(each, 16) for each in span.split(b"-"))
            sizes[int(inode)] = max(end - begin, sizes.get(int(inode), 0))
    return sizes


def proportional_bytes(pid):
    """Return a process's share of the host segments' resident pages, as the kernel counts it."""
    total, inside = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            inside = "memfd:arena-segment" in line
        elif inside and key == "Pss:":
            total += int(rest[0]) * 1024
    return total
