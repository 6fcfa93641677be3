"""The stand-in must be strict, or the tests that rely on it prove nothing.

The loader reads ``LD_LIBRARY_PATH`` at start-up, so each scenario runs in a child process.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import pytest

from . import environment

pytest.importorskip("cuda.bindings.driver")

from . import scenarios


@pytest.mark.parametrize("name", scenarios.KNOBS)
def test_scenario(name: str, tmp_path: Path) -> None:
    knobs = {"fault_file": tmp_path / "fault", **scenarios.KNOBS[name]}
    done = subprocess.run(
        [sys.executable, "-m", scenarios.__name__, name],
        env=environment(**knobs),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert done.returncode == 0, done.stderr
