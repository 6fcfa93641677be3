"""What an unchanged NumPy program gains or keeps of the host's memory under `run`."""

from tests.support.programs import output, run

RESIDENT_FALLS = """
import resource, time
import numpy as np
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
before = resident()
np.ones(300 << 20, np.uint8)
small = np.ones(1000)  # lands where the large array began
assert resident() > before + 250
deadline = time.monotonic() + 60
while resident() > before + 20:
    assert time.monotonic() < deadline
    time.sleep(0.2)
print(small.sum())
"""

TINY = """
import numpy as np
arrays = [np.full(n % 31, n) for n in range(1000)] + [np.zeros(3)]
arrays[40].resize(5000, refcheck=False)
assert all((each[:9] == n).all() for n, each in enumerate(arrays[:-1]))
assert not arrays[-1].any()
"""


def test_idle_pages_are_returned_some_seconds_after_a_peak(tmp_path):
    (tmp_path / "job.py").write_text(RESIDENT_FALLS)
    assert output(run(tmp_path / "job.py")) == "1000.0\n"


def test_tiny_arrays_stay_with_numpy_unless_something_watches_them(tmp_path):
    (tmp_path / "job.py").write_text(TINY)
    plain, poisoned = run(tmp_path / "job.py"), run("--poison", tmp_path / "job.py")
    assert output(plain) == output(poisoned) == ""
    assert ": 0 allocations" in plain.stderr
    assert "NumPy arrays under 256 bytes" in plain.stderr
    assert ": 0 allocations" not in poisoned.stderr
    assert "under 256 bytes" not in poisoned.stderr
