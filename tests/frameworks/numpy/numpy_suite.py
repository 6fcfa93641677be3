"""Runs NumPy's own tests twice, plainly and under ``arena-broker run --poison``, and compares.

python -m tests.frameworks.numpy.numpy_suite [--debug] [pytest's selection, in place of the default]
"""

import os
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
from collections import Counter
from pathlib import Path

SUITES = [
    "numpy._core.tests.test_multiarray",
    "numpy._core.tests.test_numeric",
    "numpy._core.tests.test_ufunc",
    "numpy.linalg",
    "numpy.fft",
]

# Tests whose outcome the hook is known to change, and why. Any other difference fails the run.
EXPLAINED = {}


def run_suite(selection, run_flags=None):
    """Return each test's outcome, and the run's stderr. With no ``run_flags`` there is no hook."""
    hook = [] if run_flags is None else ["-m", "arena_cli", "run", "--device=host", *run_flags]
    options = ["-q", "-m", "not slow", "--assert=plain", "--junitxml=report.xml"]
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        done = subprocess.run(
            [sys.executable, *hook, "-m", "pytest", *options, "--pyargs", *selection],
            cwd=folder,
            env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "ARENA_BROKER_DIR": folder},
            capture_output=True,
            text=True,
        )
        report = Path(folder, "report.xml")
        if not report.exists():
            raise RuntimeError(f"pytest ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return _outcomes(report), done.stderr


def _outcomes(report):
    outcomes, seen = {}, Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        seen[name] += 1
        marks = [each.tag for each in case if each.tag in ("failure", "error", "skipped")]
        outcomes[name if seen[name] == 1 else f"{name}#{seen[name]}"] = (marks or ["passed"])[0]
    return outcomes


def differences(plain, hooked):
    names = sorted(plain.keys() | hooked.keys())
    pairs = {name: (plain.get(name, "absent"), hooked.get(name, "absent")) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def main(arguments):
    debug = "--debug" in arguments
    selection = [each for each in arguments if each != "--debug"] or SUITES
    plain, _ = run_suite(selection)
    print("without the hook:", dict(Counter(plain.values())), flush=True)
    hooked, summary = run_suite(selection, ["--debug" if debug else "--poison"])
    print("with it:         ", dict(Counter(hooked.values())))
    print(summary, end="")
    changed = differences(plain, hooked)
    for name, (before, after) in changed.items():
        print(f"{name}: {before} -> {after}: {EXPLAINED.get(name, 'NOT EXPLAINED')}")
    print(f"{len(changed)} of {len(plain)} outcomes differ")
    found = debug and " 0 findings" not in summary
    return int(not plain or found or bool(changed.keys() - EXPLAINED.keys()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
