"""The harness must notice each kind of failure, or the tests that rely on it prove nothing."""

import json
import os
import subprocess
import sys

import pytest

from tests.frameworks.cuda.harness import HERE, ROOT

pytestmark = pytest.mark.standin


def test_with_standin_honours_its_settings_from_any_folder(run_case, tmp_path):
    command = [ROOT / "scripts/with-standin", sys.executable, HERE / "call.py"]
    env = {**os.environ, "STANDIN_DEVICES": "3", "STANDIN_MEMORY": "1000000"}
    del env["LD_PRELOAD"], env["STANDIN_LEDGER"]
    printed = subprocess.check_output(
        [*command, "harness_cases:devices_and_memory"], env=env, cwd=tmp_path
    )
    assert json.loads(printed) == {"value": [3, 1000000, 1000000]}


def test_each_case_has_its_own_settings(run_case):
    for devices, memory in ((2, 1000), (1, 2000)):
        done = run_case("harness_cases:devices_and_memory", "stock", devices=devices, memory=memory)
        assert done.value == [devices, memory, memory]


def test_a_violation_fails_a_case_that_ignored_it(run_case):
    with pytest.raises(AssertionError, match=r"(?s)exit status 0.*use of a destroyed stream"):
        run_case("harness_cases:ignores_an_error", "stock")


def test_a_finding_fails_a_case(run_case):
    with pytest.raises(AssertionError, match=r"(?s)exit status 3.*overrun"):
        run_case("harness_cases:overruns_an_array", "debug")


def test_a_hang_fails_a_case_and_says_where(run_case):
    with pytest.raises(AssertionError, match=r"(?s)exit status -6.* in hangs"):
        run_case("harness_cases:hangs", "stock", timeout=5)
