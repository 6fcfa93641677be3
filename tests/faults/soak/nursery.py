"""A process that has imported all that a worker needs, and forks workers, so that a kill is cheap.

It never uses gRPC. It reaps a worker only when it is asked for news, so until the run has heard of
a worker's end, that worker's process id cannot be reused.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import traceback

STOPPED = "stopped"
_PATIENCE_SECONDS = 120.0


def _fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


class Nursery:
    """``prepare()`` runs once in the new process, and returns the function that a worker runs."""

    def __init__(self, prepare):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._pid = _fork(self._serve, theirs, prepare)

    def start(self, *arguments):
        """Start a worker, and return its process id."""
        return self._ask(arguments)

    def news(self):
        """Return ``(pid, STOPPED or an exit status)`` for each worker that has stopped or ended."""
        return self._ask("news")

    def children(self):
        return self._ask("children")

    def close(self):
        """Kill the workers that are left."""
        with self._pipe, contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        os.waitpid(self._pid, 0)

    def _ask(self, request):
        self._pipe.send(request)
        assert self._pipe.poll(_PATIENCE_SECONDS), "a nursery hangs"
        return self._pipe.recv()

    def _serve(self, pipe, prepare):
        self._pipe.close()
        work, children = prepare(), set()
        gc.freeze()  # so that a worker's collections copy none of these pages

        def begin(*arguments):
            pipe.close()
            work(*arguments)

        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while request := pipe.recv():
                    if request == "news":
                        pipe.send(list(_changes(children)))
                    elif request == "children":
                        pipe.send(children)
                    else:
                        children.add(pid := _fork(begin, *request))
                        pipe.send(pid)
        finally:
            for pid in children:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _changes(children):
    while children and (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
        pid, status = change
        if os.WIFSTOPPED(status):
            yield pid, STOPPED
        else:
            children.remove(pid)
            yield pid, os.waitstatus_to_exitcode(status)
