"""Scores ``run --debug`` on examples/unedited/, and requires silence from the correct programs.

``python -m tests.faults.debug.unedited [PATTERN...]`` runs the programs whose paths match.
"""

import csv
import json
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.programs import EXAMPLES, run

GALLERY = EXAMPLES / "unedited"
CORRECT = Path(__file__).with_name("correct")
TARGET = 28
_PLACES = ("allocated", "reclaimed", "used")

# A write to freed memory is a use after free too.
KINDS = {
    "uninitialised read": {"uninitialised-read"},
    "use after free": {"use-after-free", "stale-write"},
    "overrun": {"overrun"},
    "leak": {"leak"},
}


@dataclass(frozen=True)
class Case:
    """A program, and the kind of its bug. A correct program has none."""

    path: Path
    kind: str | None = None
    trap: bool = False

    def __str__(self):
        in_gallery = self.path.is_relative_to(GALLERY)
        return str(self.path.relative_to(GALLERY if in_gallery else CORRECT.parent))

    def problem(self):
        """Run the program, and say what is wrong with the result, or return None."""
        with tempfile.TemporaryDirectory() as folder:
            flag, saved = "--trap" if self.trap else "--debug", Path(folder, "findings.json")
            done = run(flag, "--findings", saved, self.path, cwd=folder)
            findings = json.loads(saved.read_text())["findings"] if saved.exists() else []
        return self.judge(done.returncode, findings)

    def judge(self, status, findings):
        told = "; ".join(map(self._describe, findings)) or "no finding"
        if not self.kind:
            return f"{told}, exit status {status}" if findings or status else None
        if not findings or not all(map(self._is_right, findings)):
            marked = ", ".join(f"{name} {sorted(lines)}" for name, lines in self._marks().items())
            return f"{told}; expected {self.kind}, {marked}"
        return None if status else "the run exited with status 0"

    def _marks(self):
        marks = defaultdict(set)
        for number, text in enumerate(self.path.read_text().splitlines(), 1):
            if comment := re.search(r"  # ([a-z, ]+)$", text):
                for name in re.findall("allocated|used|freed|noticed|kept", comment[1]):
                    marks[name].add(number)
        return marks

    def _line(self, place):
        """Return a place's innermost line in the program itself."""
        return next((each["line"] for each in place if each["file"] == str(self.path)), None)

    def _is_right(self, finding):
        """A guard or poison shows a write only afterwards, so its own line is not asked for."""
        marks = self._marks()
        allocated, freed, used = (self._line(finding[name]) for name in _PLACES)
        if finding["kind"] not in KINDS[self.kind] or allocated not in marks["allocated"]:
            return False
        if marks["freed"] and freed not in marks["freed"]:
            return False
        if self.kind == "leak":
            return used is None or used in marks["kept"]
        after_the_fact = finding["kind"] in ("overrun", "stale-write") and not self.trap
        return after_the_fact or used in marks["used"] | marks["noticed"]

    def _describe(self, finding):
        lines = (f"{name} {self._line(finding[name])}" for name in _PLACES if finding[name])
        return ", ".join([finding["kind"], *lines])


def cases():
    with (GALLERY / "expected.csv").open() as table:
        for row in csv.DictReader(table):
            name, trap = row["program"] + ".py", row["trap"] == "true"
            yield Case(GALLERY / name, row["kind"], trap)
            yield Case(GALLERY / "fixed" / name, None, trap)
    yield from map(Case, sorted(CORRECT.glob("*.py")))


def main(patterns):
    chosen = [each for each in cases() if re.search("|".join(patterns), f"{each} {each.kind}")]
    problems = {}
    with ThreadPoolExecutor(2) as pool:
        for case, problem in zip(chosen, pool.map(Case.problem, chosen), strict=True):
            print(f"{'FAIL' if problem else 'ok':4} {case}", flush=True)
            if problem:
                problems[case] = problem
    bugs = sum(bool(each.kind) for each in chosen)
    misses = sum(bool(each.kind) for each in problems)
    noisy = len(problems) - misses
    print(f"\nnamed {bugs - misses} of {bugs} bugs")
    print(f"silent on {len(chosen) - bugs - noisy} of {len(chosen) - bugs} correct programs")
    for case, problem in problems.items():
        print(f"{'missed' if case.kind else 'not silent on'} {case}: {problem}")
    return int(not chosen or noisy > 0 or bugs - misses < (bugs if patterns else TARGET))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
