"""Brings a newly started Python into the ``arena-broker run`` that it is under.

Many such processes, such as pip or a resource tracker, never use an array. So this module imports
little, and the rest of arena-broker is imported only once the process imports a framework.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import MutableMapping
from typing import Any

RUN_VARIABLE = "ARENA_BROKER_RUN"  # the folder that the run's processes share
ALONE_VARIABLE = "ARENA_BROKER_RUN_ALONE"  # set if a hooked process must not pass the run on
UNHOOKED_FILE = "unhooked"  # in that folder; path/sitecustomize.py writes to it too

_PATH = os.path.join(os.path.dirname(__file__), "path")
_WANTED = ("numpy", "cupy", "torch", "arena_client")
_OWN_PROGRAMS = {"arena-broker", "arena_cli", "arena_broker"}


def follow(environ: MutableMapping[str, str], folder: str, *, alone: bool = False) -> None:
    """Make each Python that starts with this environment join the run."""
    stop_following(environ)
    environ[RUN_VARIABLE] = folder
    environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_PATH, environ.get("PYTHONPATH")]))
    if alone:
        environ[ALONE_VARIABLE] = "1"


def stop_following(environ: MutableMapping[str, str]) -> None:
    environ.pop(RUN_VARIABLE, None)
    environ.pop(ALONE_VARIABLE, None)
    if _PATH in (folders := environ.get("PYTHONPATH", "").split(os.pathsep)):
        environ["PYTHONPATH"] = os.pathsep.join(each for each in folders if each != _PATH)
        if not environ["PYTHONPATH"]:
            del environ["PYTHONPATH"]


@functools.cache
def prepare() -> None:
    """Called as the interpreter starts."""
    folder = os.environ.get(RUN_VARIABLE)
    if not folder or _is_arena_broker(sys.orig_argv):
        return
    import wrapt

    if os.environ.get(ALONE_VARIABLE):
        stop_following(os.environ)
    joining = _Joining(folder)
    atexit.register(joining.conclude)  # the first to be registered is the last to run
    for name in _WANTED:
        wrapt.register_post_import_hook(joining.imported, name)


def prepare_early() -> None:
    """Called by the .pth file. A dependency may be in a folder that is not on the path yet."""
    with contextlib.suppress(ImportError):  # path/sitecustomize.py tries again
        prepare()


def _is_arena_broker(command: list[str]) -> bool:
    """A broker must not become its own client, and an inner ``run`` hooks its program itself."""
    target = next((word for word in command[1:] if not word.startswith("-")), "")
    return os.path.basename(target) in _OWN_PROGRAMS


class _Joining:
    """Passes on each import as it finishes. NumPy's finishes in the middle of PyTorch's."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._tried = False
        self._process: Any = None
        self._unhooked: list[object] = []

    def imported(self, module: object) -> None:
        self._unhooked.append(module)
        if not self._tried and os.path.isdir(self._folder):  # the run may have ended
            self._tried = True
            self._join()
        while self._process and self._unhooked:
            self._process.frameworks.hook(self._unhooked.pop(0))

    def _join(self) -> None:
        try:
            process = importlib.import_module("arena_cli.run.process")
        except Exception as error:  # for example, a dependency of the wrong version
            with open(os.path.join(self._folder, UNHOOKED_FILE), "a", errors="replace") as file:
                print(f"{sys.executable} ran unhooked: {error}", file=file)
        else:
            self._process = process.join(self._folder)

    def conclude(self) -> None:
        if self._process:
            self._process.conclude()
