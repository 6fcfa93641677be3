import itertools
import json

import pytest

from benchmarks import __main__ as suite
from benchmarks import harness, pools, publish, runner, workloads
from benchmarks.gpu.__main__ import SECONDS
from benchmarks.harness import Row, at_least, at_most, compare
from benchmarks.results import Results

PAGE = (runner.ROOT / "docs" / "performance.md").read_text(encoding="utf-8")


def test_trials_take_turns_and_the_warm_up_is_dropped():
    clock = itertools.count()
    samples = harness.interleave(dict.fromkeys("ab", lambda: next(clock)), rounds=3)
    assert samples == {"a": [2, 5, 6], "b": [3, 4, 7]}


def test_a_ratio_is_taken_within_each_round():
    row = compare("work", "peer", [1, 50, 9], [2, 100, 1], at_most(0.5))
    assert (row.value, row.spread, row.missed) == (0.5, (0.5, 4.75), False)
    assert row.detail == "9 s beside 2 s"


def test_more_time_is_less_bandwidth():
    row = compare("work", "peer", [2.0], [1.0], at_least(0.9), nbytes=10**9)
    assert (row.value, row.missed, row.detail) == (0.5, True, "0.50 GB/s beside 1.000 GB/s")


def test_a_replay_frees_each_block_with_its_size():
    operations, calls = workloads.whole([[(0, 10), (1, 20)], [(0, -10)]]), []
    names = {"alloc": lambda n: f"block {n}", "free": lambda *call: calls.append(call)}
    pools.Pool("alloc(n)", "free({block}, {n})", names).replay(operations)()
    assert calls == [("block 10", 10), ("block 20", 20)]


@pytest.mark.parametrize("name", workloads.TRACES)
def test_a_looped_trace_neither_leaks_nor_frees_twice(name):
    beginning, steps = workloads.looped(workloads.recorded(name))
    live, counts = set(), set()
    for step in [beginning, *itertools.islice(steps, 30)]:
        for block, nbytes in step:
            assert (block in live) == (nbytes < 0)
            live ^= {block}
        counts.add(len(live))
    assert len(counts) == 1


def test_a_failed_benchmark_is_recorded_and_fails_the_run(tmp_path):
    path = tmp_path / "results.json"
    assert runner.run_all({"no_such_module": 120}, Results("a machine"), path) == 1
    assert Results.read(path).failures == {"no_such_module": "it ended with status 1"}


def test_a_benchmark_that_hangs_is_stopped(tmp_path, monkeypatch):
    (tmp_path / "hangs.py").write_text("from signal import pause as run")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(runner.BenchmarkError, match="did not finish"):
        runner.collect("hangs", 0.5)


def test_each_row_is_saved_before_the_next_is_measured(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    (tmp_path / "rows.py").write_text(
        "import os, time\n"
        "from benchmarks.harness import Row\n"
        "def run():\n"
        "    yield Row('first', '', None)\n"
        f"    while not os.path.exists({str(path)!r}): time.sleep(0.01)\n"
        "    os._exit(7)\n"
    )
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, rows; sys.modules['benchmarks.rows'] = rows"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{runner.ROOT}")
    assert runner.run_all({"rows": 30}, Results("a machine"), path) == 1
    saved = Results.read(path)
    assert saved.sections == {"rows": [Row("first", "", None)]}
    assert saved.failures == {"rows": "it ended with status 7"}


def test_a_result_file_reaches_the_page_and_the_readme(tmp_path):
    work = "`alloc(n).free()` in a scope, 4 KiB"
    rows = [
        compare(work, "CuPy's pool", [1e-7] * 2, [2e-7] * 2, at_most(0.35)),
        Row("a|b", "", None),
    ]
    saved = Results("a <machine>", load=0, sections={"allocation": rows})
    saved.save(tmp_path / "results.json")
    assert Results.read(tmp_path / "results.json") == saved

    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text(PAGE, encoding="utf-8")
    (tmp_path / "README.md").write_text("<!-- figures: headline -->\nold\n<!-- end -->")
    publish.publish(saved, tmp_path)
    page = (tmp_path / "docs/performance.md").read_text(encoding="utf-8")
    assert "(0.50 to 0.50), missed**" in page
    assert r"| a\|b |  | not measured |" in page
    assert "Measured on a <machine>, with Python" in page
    assert page.partition("figures: tightness")[2] == PAGE.partition("figures: tightness")[2]
    assert publish.rewrite(page, saved) == page
    readme = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "4 KiB from Python | 0.50\N{MULTIPLICATION SIGN} | CuPy's pool |" in readme
    assert "old" not in readme


@pytest.mark.parametrize("name", [*suite.NAMES, *SECONDS])
def test_the_page_has_a_place_for_every_benchmark(name):
    results = Results("a machine", sections={name: [Row("a new row", "", 1.0)]})
    assert publish.rewrite(PAGE, results).count("a new row") == 1


def test_figures_with_no_place_are_refused():
    with pytest.raises(ValueError, match="no <!-- figures: other -->"):
        publish.rewrite(PAGE, Results("a machine", sections={"other": []}))


@pytest.mark.parametrize("text", ["", "[]", "{}", json.dumps({"version": 2, "sections": {}})])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "other").write_text(text)
    with pytest.raises(ValueError, match="other is not a result file"):
        Results.read(tmp_path / "other")


@pytest.mark.parametrize("peers", [*itertools.permutations(["plain Python", "stock PyTorch"])])
def test_the_headline_has_the_worst_case_of_debug_mode_in_any_framework(peers):
    rows = [Row("a loop under `run --debug`", peer, 2.0 + n) for n, peer in enumerate(peers)]
    page = publish.rewrite(
        PAGE, Results("a machine", sections={"pytorch": rows, "numpy_programs": []})
    )
    assert f"tiny arrays | 3.00\N{MULTIPLICATION SIGN} | {peers[1]} |" in publish.headline(page)
