"""Compiles the stand-in's libraries, and keeps them under ``build/standin`` by content."""

from __future__ import annotations

import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "standin"
_FLAGS = ["-std=c++17", "-fPIC", "-pthread", "-fno-strict-aliasing", "-Wall"]


def cached(inputs: Iterable[Path], make: Callable[[Path], None], *facts: object) -> Path:
    """Return the folder that ``make(folder)`` fills from these inputs, making it only once.

    Each version has its own folder, so a rebuild never changes a library under a running test.
    """
    digest = hashlib.sha256(repr((_FLAGS, os.uname().machine, facts)).encode())
    for path in inputs:
        digest.update(path.read_bytes())
    folder = CACHE / digest.hexdigest()[:16]
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                    draft = Path(scratch, "draft")
                    draft.mkdir()
                    make(draft)
                    draft.rename(folder)
    return folder


def gxx(*arguments: object) -> str:
    command = ["g++", *_FLAGS, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the stand-in did not build:\n{done.stderr}")
    return done.stdout


def compile_all(sources: dict[Path, list[str]], folder: Path) -> list[Path]:
    """Compile each source with its flags, and return the object files."""

    def compile_one(source: Path) -> Path:
        target = folder / f"{source.stem}.o"
        gxx(*sources[source], "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, sources))


def link(library: Path, *arguments: object) -> None:
    gxx("-shared", f"-Wl,-soname,{library.name},-Bsymbolic,-z,nodelete", *arguments, "-o", library)
