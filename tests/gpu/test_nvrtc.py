"""The kernels are compiled by an NVRTC that is no newer than the driver."""

import subprocess
import sys
from importlib import metadata

import pytest

from tests import standin

# An NVRTC 13 that supports no GPU, so that it is plain when it was the one loaded.
NVRTC_13 = """
int nvrtcGetNumSupportedArchs(int* count) { return *count = 0; }
int nvrtcGetSupportedArchs(int* known) { return 0; }
const char* nvrtcGetErrorString(int status) { return ""; }
"""
PROGRAM = "from arena_kernels import compile_kernels; print(compile_kernels(90)[1:4].decode())"


def test_a_cuda_12_driver_is_not_given_the_output_of_nvrtc_13(tmp_path):
    if not any(each.name == "nvidia-cuda-nvrtc-cu12" for each in metadata.distributions()):
        pytest.skip("NVRTC 12 is not installed")
    library = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"
    library.parent.mkdir(parents=True)
    compiler = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=NVRTC_13, text=True, check=True)

    def compile_for(driver_version):
        env = standin.environment(driver_version=driver_version)
        command = [sys.executable, "-c", PROGRAM]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert compile_for(12040).stdout == "ELF\n"
    assert "no longer supports sm_90" in compile_for(13000).stderr
