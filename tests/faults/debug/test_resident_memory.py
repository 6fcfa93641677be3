"""Poison and debug mode keep no more memory resident than they need."""

import pytest

from tests.support.programs import output, run

SPARSE_ZEROS = """
import ctypes, math, resource
import numpy as np

def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

np.ones(1)
before = peak_mib()
for _ in range(2):
    table = np.zeros(512 << 20, np.uint8)
    assert not table[:: 100 << 20].any()
    table[:: 100 << 20] = 1
    touched = ctypes.c_float.from_address(table[100 << 20 :].ctypes.data)
    del table
    assert math.isnan(touched.value)
print(peak_mib() - before)

for size in (8, 48 << 20):  # these are placed on pages that poison had left out
    assert np.isnan(np.empty(size // 4, np.float32)).all()
"""


@pytest.mark.parametrize("flag", ["--poison", "--debug"])
def test_the_untouched_pages_of_large_zeros_stay_untouched(tmp_path, shared_broker, flag):
    (tmp_path / "job.py").write_text(SPARSE_ZEROS)
    done = run(flag, "--socket", shared_broker("host").socket, "job.py", cwd=tmp_path)
    assert int(output(done)) < 64
