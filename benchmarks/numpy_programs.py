"""Whole NumPy programs under ``run``, beside plain Python."""

import tempfile
from importlib.util import find_spec

from benchmarks.harness import Row, at_most, compare, show
from benchmarks.jobs import Way, race, under_run


def _rows(program: str, label: str, ways: dict[str, tuple[Way, float | None]]) -> list[Row]:
    plain = "plain Python"
    entrants = {plain: Way()} | {name: way for name, (way, _) in ways.items()}
    jobs = race(f"numpy_loops.{program}", entrants, 31)
    return [
        compare(
            f"{label} under `{name}`",
            plain,
            jobs[name].seconds,
            jobs[plain].seconds,
            at_most(bound) if bound else None,
        )
        for name, (_, bound) in ways.items()
    ]


def run() -> list[Row]:
    hooked: dict[str, tuple[Way, float | None]] = {"run": (under_run(), 1.05)}
    checked = {"run --poison": (under_run("--poison"), None)}
    checked["run --debug"] = under_run("--debug"), None
    with tempfile.TemporaryDirectory() as folder:
        small = hooked | {
            "run --debug": (under_run("--debug"), 2),
            "run --record": (under_run("--record", f"{folder}/trace.csv"), 1.3),
        }
        if find_spec("memray"):
            small["memray run"] = Way(["-m", "memray", "run", "-qo", f"{folder}/memray"]), None
        return [
            *_rows("mlp_fit", "a scikit-learn MLP fit", hooked | checked),
            *_rows("control_loop", "a control loop on small arrays", small),
            *_rows("arithmetic", "arithmetic on 64-byte arrays", hooked),
        ]


if __name__ == "__main__":
    show(run())
