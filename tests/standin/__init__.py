"""A strict stand-in for ``libcuda.so.1``, so that CUDA code can be tested with no GPU.

Start a process with ``environment()`` and ``cuda-bindings`` loads the stand-in in place of the
driver. It shares real memory between processes, runs the project's kernels on the CPU, refuses
what ``cuda.h`` forbids, and holds stream work back until something waits for it. It says nothing
about hardware or speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_KERNELS = _ROOT / "kernels" / "arena_kernels"
_CACHE = _ROOT / "build" / "standin"
_LIBRARY = "libcuda.so.1"
_KNOBS = {"devices", "memory", "seed", "disable", "integrated", "fault_file", "driver_version"}
_FLAGS = ["-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing", "-Wall"]
# Only the loops over memory are worth the compile time.
_OPTIMISED = {"kernels.cpp": "-O2", "transfers.cpp": "-O3"}


def build() -> Path:
    """Compile the stand-in if its sources changed, and return the folder that holds it."""
    sources = sorted(_HERE.glob("*.cpp"))
    headers = [*sorted(_HERE.glob("*.h")), _KERNELS / "spans.cu", _KERNELS / "span_batch.h"]
    digest = hashlib.sha256(repr((_FLAGS, _OPTIMISED, os.uname().machine)).encode())
    for path in sources + headers:
        digest.update(path.read_bytes())
    # One folder per version, so that a rebuild never changes a library under a running test.
    folder = _CACHE / digest.hexdigest()[:16]
    if not (folder / _LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / _LIBRARY).exists():
                _compile(sources, folder)
    return folder


def _compile(sources: list[Path], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:

        def compile_one(source: Path) -> str:
            target = f"{scratch}/{source.stem}.o"
            level = _OPTIMISED.get(source.name, "-O0")
            _gxx(level, f"-I{_KERNELS}", "-c", str(source), "-o", target)
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
        linked = f"{scratch}/{_LIBRARY}"
        _gxx("-shared", f"-Wl,-soname,{_LIBRARY},-Bsymbolic,-z,nodelete", *objects, "-o", linked)
        os.replace(linked, folder / _LIBRARY)


def _gxx(*arguments: str) -> None:
    done = subprocess.run(["g++", *_FLAGS, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the stand-in driver did not build:\n{done.stderr}")


def environment(**knobs: object) -> dict[str, str]:
    """Return ``os.environ`` changed so that a child process loads the stand-in.

    An inherited ``CUDA_VISIBLE_DEVICES`` is dropped, because it describes real GPUs. A knob given
    as ``None`` is unset.

    Knobs:
        devices: How many GPUs there are (1). With 0, ``cuInit`` reports no device.
        memory: Bytes that one process may allocate on each GPU (16 GiB).
        seed: Decides how far each query advances held-back work (0).
        disable: Comma-separated features that report "not supported": vmm, ipc, module, memset.
        integrated: Whether the GPUs report sharing the host's memory.
        fault_file: Once this path exists, calls fail with sticky error 700.
        driver_version: What ``cuDriverGetVersion`` reports (13000).
        visible_devices: The value of ``CUDA_VISIBLE_DEVICES``.
    """
    env = dict(os.environ)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    search_path = [str(build()), env.get("LD_LIBRARY_PATH", "")]
    env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
    for knob, value in knobs.items():
        if knob not in _KNOBS and knob != "visible_devices":
            raise TypeError(f"unknown stand-in knob {knob!r}")
        name = f"STANDIN_{knob.upper()}" if knob in _KNOBS else "CUDA_VISIBLE_DEVICES"
        if value is None:
            env.pop(name, None)
        else:
            env[name] = str(int(value) if isinstance(value, bool) else value)
    return env


class Controls:
    """Observes and steers the stand-in of this process.

    Function names are those given to ``cuGetProcAddress``, with no ``_v2`` suffix.

    Raises:
        OSError: This process was not started with ``environment()``.
    """

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL(_LIBRARY)
        if not hasattr(library, "standin_calls"):
            raise OSError(f"the loaded {_LIBRARY} is not the stand-in")
        library.standin_calls.restype = ctypes.c_uint64
        library.standin_synchronizations.restype = ctypes.c_uint64
        library.standin_pending.restype = ctypes.c_uint64
        library.standin_violations.restype = ctypes.c_char_p
        library.standin_live_objects.restype = ctypes.c_char_p

    def calls(self, name: str) -> int:
        """Count the calls of a function, failed ones included."""
        return int(self._library.standin_calls(name.encode()))

    def synchronizations(self) -> int:
        """Count blocking waits of any kind, whether or not there was work to wait for."""
        return int(self._library.standin_synchronizations())

    def violations(self) -> list[str]:
        """List the forbidden things seen so far, even those whose error code was ignored."""
        return list(self._library.standin_violations().decode().splitlines())

    def pending(self) -> int:
        """Count held-back operations, leaving out event records and waits."""
        return int(self._library.standin_pending())

    def live_objects(self) -> dict[str, int]:
        """Count, by kind, what has been created and not yet destroyed."""
        lines = self._library.standin_live_objects().decode().splitlines()
        return {kind: int(count) for kind, count in map(str.split, lines)}

    def fail_next(self, name: str, code: int) -> None:
        """Make the next call of a function fail. Requests queue up, and sticky codes stick."""
        self._library.standin_fail_next(name.encode(), int(code))

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Stop queries from advancing work, as if the GPU were busy. Waits still run it."""
        before = self._library.standin_hold(1)
        try:
            yield
        finally:
            self._library.standin_hold(before)

    def drain(self) -> None:
        """Run all held-back work, as if time had passed. This counts as no synchronization."""
        self._library.standin_drain()
