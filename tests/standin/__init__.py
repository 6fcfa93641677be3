"""A strict stand-in for ``libcuda.so.1``, so that CUDA code can be tested with no GPU.

Start a process with ``environment()`` and ``cuda-bindings`` loads the stand-in in place of the
driver. It shares real memory between processes, runs the project's kernels on the CPU, refuses
what ``cuda.h`` forbids, and holds stream work back until something waits for it. It says nothing
about hardware or speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

from .compiling import ROOT, cached, compile_all, link

_HERE = Path(__file__).resolve().parent
_KERNELS = ROOT / "kernels" / "arena_kernels"
_LIBRARY = "libcuda.so.1"
_KNOBS = {
    "devices",
    "memory",
    "ledger",
    "seed",
    "disable",
    "integrated",
    "fault_file",
    "violations",
    "driver_version",
}
# Only the loops over memory are worth the compile time.
_OPTIMISED = {"kernels.cpp": "-O2", "transfers.cpp": "-O3"}


def build() -> Path:
    """Compile the driver if its sources changed. The folder holds it and its object files."""
    sources = {
        source: [_OPTIMISED.get(source.name, "-O0"), "-fvisibility=hidden", f"-I{_KERNELS}"]
        for source in sorted(_HERE.glob("*.cpp"))
    }
    headers = [*sorted(_HERE.glob("*.h")), _KERNELS / "spans.cu", _KERNELS / "span_batch.h"]
    return cached(
        [*sources, *headers],
        lambda folder: link(folder / _LIBRARY, *compile_all(sources, folder)),
        _OPTIMISED,
    )


def environment(**knobs: object) -> dict[str, str]:
    """Return ``os.environ`` changed so that a child process loads the stand-in.

    An inherited ``CUDA_VISIBLE_DEVICES`` is dropped, because it describes real GPUs. A knob given
    as ``None`` is unset.

    Knobs:
        devices: How many GPUs there are (1). With 0, ``cuInit`` reports no device.
        memory: Bytes on each GPU (16 GiB).
        ledger: A file. Processes that name the same one share that memory; others each have it all.
        seed: Decides how far each query advances held-back work (0).
        disable: Comma-separated features that report "not supported": vmm, ipc, module, memset,
            and peer (access between GPUs).
        integrated: Whether the GPUs report sharing the host's memory.
        fault_file: Once this path exists, calls fail with sticky error 700.
        violations: A file to which every process appends its violations.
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
        """Count blocking waits, whether or not there was work to wait for.

        ``cuMemSetAccess`` and ``cuMemUnmap`` wait too, but only ``calls`` counts them.
        """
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
