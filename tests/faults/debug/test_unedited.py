"""A sample of the second gallery. `make test-gallery` scores all of it."""

import pytest

from tests.faults.debug.unedited import cases

CASES = {str(each): each for each in cases()}
SAMPLE = ["numpy_top_five_keeps_ranking.py", "numpy_cache_keyed_by_time.py"]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_bug_is_named_and_its_twin_is_silent(name):
    assert CASES[name].problem() is None
    assert CASES[f"fixed/{name}"].problem() is None


def test_the_scorer_accepts_only_the_right_kind_lines_and_status():
    bug, twin = CASES["numpy_divide_where.py"], CASES["fixed/numpy_divide_where.py"]
    lines = bug.path.read_text().splitlines()

    def at(marker, shift=0):
        [number] = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}")]
        return [{"file": str(bug.path), "line": number + shift}]

    right = {
        "kind": "uninitialised-read",
        "allocated": at("allocated"),
        "reclaimed": [],
        "used": at("used"),
    }
    assert bug.judge(3, [right]) is None and twin.judge(0, []) is None
    for wrong in ({"kind": "leak"}, {"allocated": at("allocated", -1)}, {"used": []}):
        assert bug.judge(3, [right | wrong]) and bug.judge(3, [right, right | wrong])
    assert bug.judge(0, [right]) and bug.judge(3, [])
    assert twin.judge(3, [right]) and twin.judge(1, [])
