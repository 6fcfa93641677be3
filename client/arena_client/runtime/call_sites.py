"""Tells the user's files from those of libraries, for the native table of call sites."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import site
import sys
import sysconfig

from arena_core._native import Sites

_OWN_PACKAGES = ("arena_client", "arena_core", "arena_cli")

# These only pass a call on, as `np.ones` and `nn.Linear` do, so their caller is the line to show.
_WRAPPERS = (
    "cupy/_creation/",
    "numpy/_core/",
    "numpy/core/",
    "torch/_",
    "torch/autograd/",
    "torch/functional.py",
    "torch/nn/functional.py",
    "torch/nn/modules/",
    "torch/overrides.py",
    "torch/storage.py",
    "torch/utils/_",
    "wrapt/",
)
_NOT_WRAPPERS = ("numpy/_core/tests/", "numpy/core/tests/")


def new_sites() -> Sites:
    return Sites(*_path_prefixes(_search_path()))


def is_users_file(path: str) -> bool:
    return not any(path.startswith(tuple(each)) for each in _path_prefixes(_search_path()))


def _search_path() -> tuple[str, ...]:
    return tuple(each for each in sys.path if isinstance(each, str))


@functools.lru_cache(maxsize=1)
def _path_prefixes(search_path: tuple[str, ...]) -> tuple[list[str], list[str], list[str]]:
    """Return how the paths of this project's files, of libraries and of wrappers begin."""
    specs = filter(None, map(importlib.util.find_spec, _OWN_PACKAGES))
    own = [os.path.dirname(spec.origin) + os.sep for spec in specs if spec.origin]
    paths = sysconfig.get_paths()
    # Launchers and contextlib's wrappers are left out of reported stacks too.
    own += [os.path.join(paths["stdlib"], name) for name in ("contextlib.py", "runpy.py")]
    own += [os.path.join(paths["scripts"], "arena-broker"), "<frozen "]

    folders = [paths["purelib"], paths["platlib"], *site.getsitepackages()]
    # The first entry is the program's own folder, whatever is installed in it.
    folders += [site.getusersitepackages(), *filter(_holds_installed_packages, search_path[1:])]
    installed = _spellings(folders)
    libraries = [folder + name for folder in installed for name in ("", *_NOT_WRAPPERS)]
    wrappers = [folder + name for folder in installed for name in _WRAPPERS]
    wrappers += [*_spellings([paths["stdlib"], paths["scripts"]]), "<__array_function__"]
    return _encodable(own), _encodable(libraries), _encodable(wrappers)


def _holds_installed_packages(folder: str) -> bool:
    """An editable install leaves no .dist-info beside its source, which stays the user's code."""
    with contextlib.suppress(OSError, ValueError):
        if not os.path.samefile(folder, os.curdir):
            return any(name.endswith(".dist-info") for name in os.listdir(folder))
    return False


def _spellings(folders: list[str]) -> set[str]:
    resolved = [*folders, *map(os.path.realpath, folders)]
    return {os.path.join(folder, "") for folder in resolved}


def _encodable(prefixes: list[str]) -> list[str]:
    return [prefix.encode(errors="replace").decode() for prefix in prefixes]
