"""The environment of a child Python that runs this project from another working directory."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path


def with_search_paths(environ: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which the child finds the modules and libraries that this does.

    The program's own folder is left out, since its files could hide the child's modules.
    """
    result = dict(environ)
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        if result.get(name):
            result[name] = os.pathsep.join(map(_absolute, result[name].split(os.pathsep)))
    inherited = [each for each in sys.path[1:] if isinstance(each, str) and os.path.isabs(each)]
    folders = [result.get("PYTHONPATH", ""), *inherited, str(Path(__file__).parents[1])]
    result["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return result


def _absolute(folder: str) -> str:
    if folder.startswith("$"):  # the loader expands $ORIGIN
        return folder
    try:
        return os.path.abspath(folder)
    except FileNotFoundError:  # the working directory has been deleted
        return folder
