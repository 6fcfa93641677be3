"""Rewrites the tables in docs/performance.md, and the README's chart, from a result file."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import Row
from benchmarks.results import Results
from benchmarks.runner import ROOT


def _line(row: Row) -> str:
    result = f"**{row.result}, missed**" if row.missed else row.result
    cells = (row.work, row.beside, result, row.goal, row.detail)
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _table(name: str, results: Results) -> str:
    command = "make gpu-bench" if name.startswith("gpu.") else f"make bench ONLY={name}"
    lines = ["| Work | Beside | Result | Target | Figures |", "| --- | --- | --- | --- | --- |"]
    lines += map(_line, results.sections[name])
    busy = f", under a load average of {results.load:.1f}" if results.busy else ""
    return "\n".join([*lines, "", f"`{command}`, on {results.hardware}{busy}."])


def rewrite(page: str, results: Results) -> str:
    """Replace what stands between each section's markers. Other sections stay as they are."""
    blocks = {name: _table(name, results) for name in results.sections}
    on_gpu = any(name.startswith("gpu.") for name in blocks)
    versions = ", ".join(f"{name} {version}" for name, version in results.software.items())
    blocks["gpu.software" if on_gpu else "software"] = f"Measured with {versions}."
    for name, text in blocks.items():
        place = re.search(rf"<!-- figures: {re.escape(name)} -->\n(.*?)<!-- end -->", page, re.S)
        if not place:
            raise ValueError(f"the page has no <!-- figures: {name} --> marker")
        page = f"{page[: place.start(1)]}{text}\n{page[place.end(1) :]}"
    return page


def publish(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(rewrite(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    if rows := results.sections.get("allocation"):
        image = chart.draw(rows, results.hardware)
        (docs / "images" / "speed.svg").write_text(image, encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a file under results/")
    try:
        results = Results.read(parser.parse_args().file)
        for name in results.failures:  # whose sections are incomplete
            results.sections.pop(name, None)
        publish(results, ROOT / "docs")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"Rewrote: {', '.join(results.sections) or 'nothing'}")
    for name, failure in results.failures.items():
        print(f"Left as it was: {name}, because {failure}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
