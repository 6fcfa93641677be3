"""Imports the modules that its arguments name, then runs each of the harness's requests in a fork.

A request is a line of JSON. The answer is two lines: the child's pid, then its exit status.
"""

import ctypes
import faulthandler
import gc
import importlib
import json
import os
import resource
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1


def fork_for_each_request():
    """Returns only in a child, with its request."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    os._exit(0)


def become(request):
    """Do what ``python COMMAND...`` would."""
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # end with the server
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(request["env"], PYTHONFAULTHANDLER="1")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, name in enumerate(("stdout", "stderr"), 1):
        path = os.path.join(request["folder"], name)
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    command = request["command"]
    if request["fresh"]:
        os.execv(sys.executable, [sys.executable, *command])
    faulthandler.enable()
    if command[0] == "-m":
        sys.argv[:] = command[1:]
        runpy.run_module(command[1], run_name="__main__")
    else:
        sys.argv[:] = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    for module in ["arena_cli.main", "arena_cli.run", *sys.argv[1:]]:
        importlib.import_module(module)
    gc.freeze()  # so that a child's collections do not copy every page
    become(fork_for_each_request())
