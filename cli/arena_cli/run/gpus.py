"""Finds out whether PyTorch has a GPU, without starting CUDA in this process.

Starting CUDA would fix CUDA_VISIBLE_DEVICES, and leave forked children unable to use a GPU.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# cuInit fails where there is no GPU.
_ASK_THE_DRIVER = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


def torch_has_gpu(torch: Any, environ: Mapping[str, str]) -> bool:
    if torch.version.hip or getattr(torch.version, "xpu", None):
        return True  # AMD's and Intel's GPUs are not looked for, so the build is taken at its word
    if not torch.backends.cuda.is_built():
        return False
    if environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):  # the usual case, and the driver is slow to start
        return True
    # WSL and Jetson have no such files. A machine with no GPU may still have the driver's library.
    ask = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER]
    return not subprocess.run(ask, env=environ, capture_output=True, check=False).returncode
