"""``arena-broker run`` puts this folder on PYTHONPATH, so each Python under it imports this file.

That may be any Python 3, with or without arena-broker installed.
"""

import os
import sys


def _join_the_run() -> None:
    try:
        from arena_cli import startup

        startup.prepare()
    except Exception as error:
        folder = os.environ.get("ARENA_BROKER_RUN", "")
        if os.path.isdir(folder):
            reason = "it lacks arena-broker" if isinstance(error, ImportError) else str(error)
            with open(os.path.join(folder, "unhooked"), "a", errors="replace") as file:
                print(sys.executable + " ran unhooked: " + reason, file=file)


def _import_the_hidden_sitecustomize() -> None:
    this = sys.modules.pop(__name__)
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import system expects to find one


sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
try:
    _import_the_hidden_sitecustomize()  # first, since it may add to sys.path
finally:
    _join_the_run()
