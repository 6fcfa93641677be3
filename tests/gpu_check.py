"""Runs the checks for a real GPU, the most telling first.

Each check is a pytest run with a time limit, and the result file is rewritten after each. The exit
status is 1 if there is no GPU or any check fails.
"""

import argparse
import contextlib
import ctypes
import datetime
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest

from arena_core.devices import open_device
from arena_core.errors import DeviceError
from tests.support.rig import spread_streams

TESTS = Path(__file__).parent
FRAMEWORKS = TESTS / "frameworks" / "cuda"
PACKAGES = ("arena-broker", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x", "numpy", "torch")
STAND_IN = "there is no GPU: the driver is the tests' stand-in"


@dataclass(frozen=True)
class Check:
    name: str
    paths: str  # under tests/, with spaces between them
    keywords: str = ""  # as for pytest's -k
    seconds: float = 300
    gpus: int = 1


_ARITHMETIC = "frameworks/cuda/test_arithmetic.py"
_NAMED = "arithmetic hooks programs operator_checks watch"
_THE_REST = " and ".join(f"not test_{name}.py" for name in _NAMED.split())

# Outside tests/contract and tests/frameworks/cuda, a check runs only tests that are marked `gpu`.
CHECKS = [
    Check("training", _ARITHMETIC, "mixed_precision or transformer_encoder or convolutions"),
    Check("dropout-in-a-graph", _ARITHMETIC, "dropout_in_a_graph"),
    Check("fsdp2", _ARITHMETIC, "fsdp2"),
    Check("two-gpus", _ARITHMETIC, "two_gpus", gpus=2),
    Check("streams-and-threads", _ARITHMETIC, "prefetching"),
    Check("programs", "frameworks/cuda/test_programs.py", "_cases and not stock", 900),
    Check("leaks", "frameworks/cuda/test_leaks.py"),
    Check("refresh", "contract/test_refresh.py frameworks/cuda/test_refresh.py"),
    Check("pause", "contract/test_pause.py"),
    Check("turns", "contract/test_turns.py frameworks/cuda/test_turns.py"),
    Check("operator-checks", "frameworks/cuda/test_operator_checks.py"),
    Check("watch", "frameworks/cuda/test_watch.py", seconds=600),
    Check("contract", "contract", seconds=900),
    Check("hooks", "frameworks/cuda/test_hooks.py frameworks/numpy/test_interchange.py"),
    Check("demo", "unit/cli/test_demo.py"),
    Check("examples", "frameworks/numpy/test_examples.py", seconds=900),
    Check("frameworks", "frameworks/cuda", _THE_REST, 1800),
    Check("unavailable-features", "frameworks/cuda/test_programs.py", "one_warning", 900),
]


class Tally:
    """A pytest plugin that picks the tests for hardware, and notes how each went.

    A skip counts as a failure, except in the frameworks' suite. Its cases skip when they need the
    stand-in's settings, a second GPU or an optional package.
    """

    def __init__(self, without=(), output=None):
        self.without = without
        self.output = output
        self.passed = 0
        self.failed = {}
        self.skipped = {}
        self.not_applicable = {}
        self._may_skip = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        def wanted(item):
            backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
            in_suite = {TESTS / "contract", FRAMEWORKS} & set(item.path.parents)
            return (in_suite or item.get_closest_marker("gpu")) and backend not in self.without

        items[:] = filter(wanted, items)
        self._may_skip = {item.nodeid for item in items if FRAMEWORKS in item.path.parents}

    def pytest_runtest_logstart(self, nodeid):
        self._save(running=nodeid)

    def pytest_runtest_logreport(self, report):
        self.pytest_collectreport(report)
        self.passed += report.passed and report.when == "call"

    def pytest_collectreport(self, report):
        skips = self.not_applicable if report.nodeid in self._may_skip else self.skipped
        if not report.passed:
            (skips if report.skipped else self.failed)[report.nodeid] = report.longreprtext

    def pytest_sessionfinish(self):
        self._save(running=None)

    @property
    def problem(self):
        if self.failed or self.skipped:
            return f"{len(self.failed)} failed and {len(self.skipped)} were skipped"
        return None if self.passed else "no test ran"

    def _save(self, running):
        if self.output:
            names = ("problem", "passed", "failed", "skipped", "not_applicable")
            save(self.output, {"running": running, **{name: getattr(self, name) for name in names}})


def save(path, result):
    """Replace the file in one step, so that a killed run leaves it whole."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(result, indent=2) + "\n")
    draft.replace(path)


def run_pytest(output, without, *arguments):
    """The body of a check's process."""
    sys.exit(pytest.main(list(arguments), [Tally(without.split(), Path(output))]))


def run_check(check, options=(), without=()):
    """Run one check in a process group of its own, and return what became of it."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "tally.json")
        program = "import sys; from tests.gpu_check import run_pytest; run_pytest(*sys.argv[1:])"
        selection = ["-k", check.keywords, *(TESTS / path for path in check.paths.split())]
        command = [sys.executable, "-c", program, output, " ".join(without), "-q", *options]
        process = subprocess.Popen([*command, *selection], cwd=TESTS.parent, start_new_session=True)
        try:
            status = process.wait(check.seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # A process that is stuck in the driver may never die, so this does not wait for it.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        result = json.loads(output.read_text()) if output.exists() else {}
    running = result.pop("running", None)
    during = f" during {running}" if running else ""
    if status is None:
        result["problem"] = f"stopped after {check.seconds} seconds{during}"
    elif status and (running or not result.get("problem")):
        result["problem"] = f"pytest exited with {status}{during}"
    return {**result, "seconds": round(time.monotonic() - started, 1)}


def run_checks(checks, gpu, record):
    """Run the checks, and call ``record`` with the outcome so far before each and at the end."""
    options = [] if gpu["stand_in"] else ["--gpu"]
    without = [f"cuda-{kind}" for kind in ("fd", "ipc") if kind not in gpu["handles"]]
    results, tests = {}, {"failed": {}, "skipped": {}, "not_applicable": {}}

    def outcome(problem):
        passed = sum(result.get("passed", 0) for result in results.values())
        return {"problem": problem, "gpu": gpu, "checks": results, "passed": passed, **tests}

    for check in checks:
        record(outcome(f"the run ended before {check.name} had finished"))
        print(f"gpu-check: {check.name}", flush=True)
        if check.gpus > gpu["count"]:
            results[check.name] = {"problem": None, "not_run": f"it needs {check.gpus} GPUs"}
        else:
            results[check.name] = result = run_check(check, options, without)
            for kind, reasons in tests.items():
                reasons.update(result.pop(kind, {}))
    problems = [f"{name}: {each['problem']}" for name, each in results.items() if each["problem"]]
    record(outcome("; ".join([STAND_IN] * gpu["stand_in"] + problems) or None))


def describe_gpu():
    device = open_device("0")
    kernel_module = Path("/proc/driver/nvidia/version")
    return {
        "model": device.model,
        "count": device.driver("cuDeviceGetCount"),
        "cuda": device.driver("cuDriverGetVersion"),
        "driver": kernel_module.read_text().splitlines()[0] if kernel_module.exists() else None,
        "handles": device.handle_kinds(),
        "stand_in": hasattr(ctypes.CDLL("libcuda.so.1"), "standin_calls"),
    }


def describe_machine():
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    return {
        "date": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "machine": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": {name: installed[name] for name in PACKAGES if name in installed},
    }


def parse_options():
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("results/gpu-check.json"))
    add("--only", nargs="+", choices=names, default=names, help="run these checks and no others")
    add("--rehearse", action="store_true", help="run on the stand-in too; the result is no pass")
    return parser.parse_args()


def main():
    options, machine, result = parse_options(), describe_machine(), {}
    options.output.parent.mkdir(parents=True, exist_ok=True)

    def record(outcome):
        result.update({"format": 1, "ok": not outcome["problem"], **machine, **outcome})
        save(options.output, result)

    record({"problem": "the run ended while the driver was starting"})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the running check is ended
    spread_streams()
    try:
        gpu = describe_gpu()
    except DeviceError as error:
        record({"problem": f"there is no GPU: {error}"})
    else:
        if gpu["stand_in"] and not options.rehearse:
            record({"problem": STAND_IN})
        else:
            run_checks([check for check in CHECKS if check.name in options.only], gpu, record)
    print(f"gpu-check: {result['problem'] or 'passed'}; see {options.output}")
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
