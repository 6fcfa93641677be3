import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_check import CHECKS, Check, run_checks

ROOT = Path(__file__).parents[3]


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


def test_a_hang_or_a_crash_loses_no_other_result(tmp_path):
    bodies = {"hangs": "time.sleep(600)", "crashes": "os._exit(9)", "passes": "pass"}
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(
            "import os, time, pytest\n"
            "pytestmark = pytest.mark.gpu\n"
            "def test_first(): pass\n"
            f"def test_second(): {body}\n"
        )
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--gpu', action='store_true')"
    )
    checks = [
        Check(name, str(tmp_path / f"test_{name}.py"), seconds=10 if name == "hangs" else 100)
        for name in bodies
    ]
    checks.append(Check("pair", "nowhere", gpus=2))
    gpu, recorded = {"stand_in": False, "handles": ["fd"], "count": 1}, []
    run_checks(checks, gpu, lambda outcome: recorded.append(copy.deepcopy(outcome)))

    assert [len(outcome["checks"]) for outcome in recorded] == [0, 1, 2, 3, 4]
    assert all(outcome["problem"] for outcome in recorded)
    hangs, crashes, passes, pair = recorded[-1]["checks"].values()
    assert hangs["problem"].startswith("stopped after 10 seconds")
    assert re.fullmatch("pytest exited with 9 during .*test_second", crashes["problem"])
    assert (crashes["passed"], passes["passed"], passes["problem"]) == (1, 2, None)
    assert pair == {"problem": None, "not_run": "it needs 2 GPUs"}


def test_every_check_names_tests_that_exist():
    paths = [ROOT / "tests" / path for check in CHECKS for path in check.paths.split()]
    assert [path for path in paths if not path.exists()] == []
