"""Runs a program in this process as ``python`` itself would."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType


def run(command: Sequence[str], is_module: bool) -> int:
    """Return the exit status, once the program's threads and exit handlers have finished too."""
    status = 0
    try:
        _execute(command, is_module)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            status = (request.code or 0) & 0xFF
        else:
            print(request.code, file=sys.stderr)
            status = 1
    except BaseException as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    # The interpreter would do these only after the exit status is fixed.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return status


def _execute(command: Sequence[str], is_module: bool) -> None:
    # runpy's public functions put __main__ back on return, while threads may still pickle from it.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    target, sys.argv[:] = command[0], command
    if is_module:
        _search_first(os.getcwd())
        run_as_main(target)
    elif pkgutil.get_importer(path := os.path.abspath(target)):  # a folder or a zip file
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _search_first(folder: str) -> None:
    """Put the program's folder where Python has put this command's."""
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
