"""Leaks of GPU memory under `run --debug`."""

import json
import linecache

import pytest


@pytest.mark.parametrize("name", ["serving", "each_epoch", "slices", "running_loss"])
def test_a_leak_is_named(run_case, name, tmp_path):
    saved = tmp_path / "findings.json"
    done = run_case(f"leaks_cases:{name}", "debug", flags=["--findings", saved], check=False)
    assert (done.returncode, done.violations) == (3, []), done.stderr
    (finding,) = json.loads(saved.read_text())["findings"]
    place = finding["allocated"][0]
    assert (finding["kind"], place["function"] in (name, "<listcomp>")) == ("leak", True)
    assert linecache.getline(place["file"], place["line"]).endswith("# leak\n")


def test_metrics_a_bounded_cache_and_a_dataset_are_only_mentioned(run_case):
    done = run_case("leaks_cases:wanted_growth", "debug")
    for reason in ("too slow to count", "a container that has a limit", "used them later"):
        assert reason in done.stderr, done.stderr
