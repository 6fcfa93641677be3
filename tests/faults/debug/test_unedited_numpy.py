"""The NumPy and SciPy bugs of examples/unedited, apart from leaks, and programs with no bug."""

import csv
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.programs import EXAMPLES, run

GALLERY = EXAMPLES / "unedited"
CORRECT = Path(__file__).with_name("correct")
BUGS = {
    row["program"]: row
    for row in csv.DictReader((GALLERY / "expected.csv").read_text().splitlines())
    if row["kind"] != "leak" and not row["program"].startswith("torch")
}
KINDS = {
    "uninitialised read": {"uninitialised-read"},
    "use after free": {"use-after-free", "stale-write"},
    "overrun": {"overrun"},
}

# BLAS adds to this array in place, so the next line makes the first result that holds its tag.
NAMED_LATER = {"scipy_gemm_into_empty": "covariance ="}


@pytest.fixture
def findings_of(tmp_path, shared_broker):
    def run_program(*arguments):
        socket = shared_broker("host").socket
        done = run("--socket", socket, "--findings=found.json", *arguments, cwd=tmp_path)
        return done, json.loads((tmp_path / "found.json").read_text())["findings"]

    return run_program


def lines_with(program, word):
    lines = enumerate(program.read_text().splitlines(), 1)
    return {number for number, text in lines if word in text.partition("  # ")[2]}


def lines_of(finding, place):
    return {frame["line"] for frame in finding[place]}


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_named_once_at_its_lines(findings_of, name):
    pytest.importorskip(name.partition("_")[0])
    program, trap = GALLERY / f"{name}.py", BUGS[name]["trap"] == "true"
    done, findings = findings_of("--trap" if trap else "--debug", program)
    assert done.returncode and len(findings) == 1, done.stderr
    [finding] = findings
    assert finding["kind"] in KINDS[BUGS[name]["kind"]]
    assert {finding["allocated"][0]["line"]} == lines_with(program, "allocated")
    assert lines_with(program, "freed") <= lines_of(finding, "reclaimed")
    used = finding["used"][0]["line"] if finding["used"] else 0
    if name in NAMED_LATER:
        assert program.read_text().splitlines()[used - 1].startswith(NAMED_LATER[name])
    elif trap or finding["kind"] in ("uninitialised-read", "use-after-free"):
        assert {used} == lines_with(program, "used")  # only a trap sees the line of a raw write


@pytest.mark.parametrize(
    ("flag", "packages"),
    [("--debug", ["numpy", "scipy", "sklearn", "pandas"]), ("--trap", ["numpy", "scipy"])],
)
def test_correct_programs_have_no_finding(findings_of, tmp_path, flag, packages):
    programs = [GALLERY / "fixed" / f"{name}.py" for name in BUGS]
    for package in packages:
        if not find_spec(package):
            pytest.skip(f"{package} is not installed")
        programs += sorted(CORRECT.glob(f"{package}_*.py"))
    source = "import runpy, sys\nfor program in sys.argv[1:]:\n    runpy.run_path(program)\n"
    (tmp_path / "each.py").write_text(source)
    done, findings = findings_of(flag, "each.py", *programs)
    assert (done.returncode, findings) == (0, []), done.stderr
