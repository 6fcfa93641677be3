"""The Makefile chooses the CUDA extra from nvidia-smi's banner."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]


@pytest.mark.parametrize(
    ("banner", "extra"),
    [
        ("| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: 12.4 |", "cuda12"),
        ("| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: 13.0 |", "cuda13"),
        ("| NVIDIA-SMI 610.43   KMD Version: 610.43   CUDA UMD Version: 13.3 |", "cuda13"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the driver.", ""),
    ],
)
def test_the_extra_follows_the_drivers_banner(tmp_path, banner, extra):
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\necho "{banner}"\n')
    program.chmod(0o755)
    command = ["make", "--silent", "--eval", "extra: ; @echo $(CUDA)", "extra"]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, cwd=ROOT, env=env, text=True).strip() == extra
