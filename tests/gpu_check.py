"""Runs the contract suite, the demo and the framework tests on a real GPU.

It writes one result file, and fails if there is no GPU, or if any test fails or is skipped.
"""

import argparse
import ctypes
import datetime
import json
import platform
import sys
from importlib import metadata
from pathlib import Path

import pytest

from arena_core.devices import open_device
from arena_core.errors import DeviceError
from tests.contract.rig import spread_streams

TESTS = Path(__file__).parent
PACKAGES = ("arena-broker", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "numpy", "torch")


class Tally:
    """A pytest plugin that picks the tests for hardware, and notes how each went."""

    def __init__(self, without=()):
        self.without = without
        self.passed = 0
        self.failed = {}
        self.skipped = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
            chosen = TESTS / "contract" in item.path.parents or item.get_closest_marker("gpu")
            return chosen and backend not in self.without

        items[:] = filter(wanted, items)

    def pytest_runtest_logreport(self, report):
        self.pytest_collectreport(report)
        self.passed += report.passed and report.when == "call"

    def pytest_collectreport(self, report):
        if not report.passed:
            (self.skipped if report.skipped else self.failed)[report.nodeid] = report.longreprtext

    @property
    def problem(self):
        if self.failed or self.skipped:
            return f"{len(self.failed)} failed and {len(self.skipped)} were skipped"
        return None if self.passed else "no test ran"


def describe_gpu():
    device = open_device("0")
    if hasattr(ctypes.CDLL("libcuda.so.1"), "standin_calls"):
        raise DeviceError("the driver is the tests' stand-in")
    kernel_module = Path("/proc/driver/nvidia/version")
    return {
        "model": device.model,
        "cuda": device.driver("cuDriverGetVersion"),
        "driver": kernel_module.read_text().splitlines()[0] if kernel_module.exists() else None,
        "handles": device.handle_kinds(),
    }


def check():
    spread_streams()
    try:
        gpu = describe_gpu()
    except DeviceError as error:
        return {"problem": f"there is no GPU: {error}"}
    tally = Tally(without=[f"cuda-{kind}" for kind in ("fd", "ipc") if kind not in gpu["handles"]])
    status = pytest.main(["--gpu", "-q", f"--ignore={TESTS / 'deploy'}", str(TESTS)], [tally])
    return {
        "problem": tally.problem or (f"pytest exited with {int(status)}" if status else None),
        "gpu": gpu,
        "passed": tally.passed,
        "failed": tally.failed,
        "skipped": tally.skipped,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("results/gpu-check.json"))
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)  # a run that is killed must not leave an earlier pass behind
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    outcome = check()
    result = {
        "format": 1,
        "ok": not outcome["problem"],
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "machine": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": {name: installed[name] for name in PACKAGES if name in installed},
        **outcome,
    }
    output.write_text(json.dumps(result, indent=2) + "\n")
    print(f"gpu-check: {outcome['problem'] or 'passed'}; see {output}")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
