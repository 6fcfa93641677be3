"""A fatal access inside a named range prints the range's sentence, and is still fatal."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, faulthandler, resource
from arena_core import _native
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
{before}
number = _native.name_range(4096, 8192, "that page is spoken for")
{after}
ctypes.memset({address}, 0, 1)
"""


@pytest.mark.parametrize(
    ("before", "after", "address", "named"),
    [
        ("", "", 4096, True),
        ("", "", 8192, False),
        ("", "_native.forget_range(number)", 4096, False),
        ("faulthandler.enable()", "", 8191, True),
        ("", "faulthandler.enable()", 8191, True),
    ],
)
def test_a_fault_in_a_named_range_is_explained(before, after, address, named):
    program = PROGRAM.format(before=before, after=after, address=address)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == -signal.SIGSEGV
    assert done.stderr.count("that page is spoken for\n") == named
    assert ("Fatal Python error" in done.stderr) == ("faulthandler" in before + after)
