"""Rewrites the tables in docs/performance.md and the README from a result file."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.results import Results
from benchmarks.runner import ROOT

# For each of the README's rows, its words and a pattern for the page's. The highest match counts.
_HEADLINES = {
    "a GPT-2 training step on the CPU under `run`": r"`gpt` under `run` \| stock",
    "the same step under `run --debug`": r"`gpt` under `run --debug` \| stock",
    "a ResNet training step on the CPU under `run`": r"`resnet` under `run` \| stock",
    "the worst case of `run --debug`, on tiny arrays": r"[^|]*--debug` \| (?:plain|stock)",
    "allocating and freeing 4 KiB from Python": r"`alloc[^|]* 4 KiB \| CuPy",
}


def _line(row: Row) -> str:
    result = f"**{row.result}, missed**" if row.missed else row.result
    cells = (row.work, row.beside, result, row.goal, row.detail)
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _table(rows: list[Row]) -> str:
    heading = ["| Work | Beside | Result | Target | Figures |", "|---|---|---|---|---|"]
    return "\n".join([*heading, *map(_line, rows)])


def _fill(page: str, name: str, text: str) -> str:
    place = re.search(rf"<!-- figures: {re.escape(name)} -->\n(.*?)<!-- end -->", page, re.S)
    if not place:
        raise ValueError(f"the page has no <!-- figures: {name} --> marker")
    return f"{page[: place.start(1)]}{text}\n{page[place.end(1) :]}"


def rewrite(page: str, results: Results) -> str:
    """Replace what stands between each section's markers. Other sections stay as they are."""
    for name, rows in results.sections.items():
        page = _fill(page, name, _table(rows))
    on_gpu = any(name.startswith("gpu.") for name in results.sections)
    versions = ", ".join(f"{name} {version}" for name, version in results.software.items())
    busy = f", under a load average of {results.load:.1f}" if results.busy else ""
    machine = f"Measured on {results.hardware}{busy}, with {versions}."
    return _fill(page, "gpu.software" if on_gpu else "software", machine)


def headline(page: str) -> str:
    """Return the README's table. It is read from the page, so that the two always agree."""
    lines = ["| on the host, with no GPU | time | beside |", "|---|---|---|"]
    for words, pattern in _HEADLINES.items():
        rows = [line.split(" | ") for line in re.findall(rf"^\| {pattern}.*", page, re.M)]
        ratios = [(float(re.findall(r"[\d.]+", row[2])[0]), row[1]) for row in rows]
        if ratios:
            ratio, peer = max(ratios)
            lines.append(f"| {words} | {ratio:.2f}\N{MULTIPLICATION SIGN} | {peer} |")
    return "\n".join(lines)


def publish(results: Results, root: Path) -> None:
    path, readme = root / "docs" / "performance.md", root / "README.md"
    page = rewrite(path.read_text(encoding="utf-8"), results)
    front = _fill(readme.read_text(encoding="utf-8"), "headline", headline(page))
    path.write_text(page, encoding="utf-8")
    readme.write_text(front, encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a file under results/")
    try:
        results = Results.read(parser.parse_args().file)
        for name in results.failures:  # whose sections are incomplete
            results.sections.pop(name, None)
        publish(results, ROOT)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"Rewrote: {', '.join(results.sections) or 'nothing'}")
    for name, failure in results.failures.items():
        print(f"Left as it was: {name}, because {failure}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
