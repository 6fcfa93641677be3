import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.standin
def test_the_stand_in_does_not_pass_for_a_gpu(tmp_path, cuda_env):
    output = tmp_path / "result.json"
    command = [sys.executable, "-m", "tests.gpu_check", f"--output={output}"]
    assert subprocess.run(command, env=cuda_env, cwd=ROOT, capture_output=True).returncode == 1
    result = json.loads(output.read_text())
    assert (result["ok"], result["problem"]) == (
        False,
        "there is no GPU: the driver is the tests' stand-in",
    )


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("pass", "None"),
        ("pytest.skip()", "0 failed and 1 were skipped"),
        ("assert False", "1 failed and 0 were skipped"),
    ],
)
def test_a_skip_counts_as_a_failure(tmp_path, body, problem):
    (tmp_path / "test_it.py").write_text(f"import pytest\n@pytest.mark.gpu\ndef test(): {body}\n")
    program = (
        "import sys, pytest; from tests.gpu_check import Tally; tally = Tally();"
        "pytest.main([sys.argv[1]], [tally]); print(tally.problem)"
    )
    command = [sys.executable, "-c", program, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == problem
