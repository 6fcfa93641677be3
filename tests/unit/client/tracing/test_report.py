import dataclasses
import errno
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from arena_cli.report.analysis import FREE, Analysis
from arena_cli.report.page import render
from arena_cli.traces import read_trace
from arena_client.tracing.format import Growth, SourceLine

MIB = 1 << 20


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._text = [], [], []
        self.feed(html)
        self.text = " ".join("".join(self._text).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self._text.append(data)


@pytest.fixture
def report(command, tmp_path):
    def run(trace):
        status, _, errors = command("report", trace, "-o", tmp_path / "out.html")
        assert status == 0, errors
        return Page((tmp_path / "out.html").read_text())

    return run


def test_a_recorded_trace_has_every_part(report, golden):
    page = report(golden)
    assert page.tags.count("svg") == 2
    for words in (
        "Peak live3.001 MiB in step 0",
        "Peak reserved8 MiB",
        "4 MiB in 2 segments",
        "hidden = arena.alloc(3 << 20)train.py:8 in <module>",
        "which was reclaimed by the end of step 1",
        "hidden.read()train.py:12",
    ):
        assert words in page.text
    assert "not finished" not in page.text


def test_the_page_fetches_nothing(report, golden):
    page = report(golden)
    assert not {"script", "link", "img", "image", "iframe"}.intersection(page.tags)
    targets = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert targets
    assert all(target.startswith("#") for target in targets)
    assert not re.search(r"@import|url\((?!#)", page.text + str(page.attributes))


def test_a_plain_trace_shows_what_it_has(report, real_traces):
    page = report(real_traces / "bert_varlen.csv.gz")
    assert page.tags.count("svg") == 1
    assert "Peak live547.7 MiB" in page.text
    assert re.search(r"Outlives the step that made it 80\.\d+ MiB", page.text)
    assert "Peak reserved" not in page.text


def test_names_and_paths_stay_text(report, golden, write):
    markup = "</title></svg><script>alert(1)</script><b onclick='x' $\\frac{$ {{7*7}} \"&amp;"
    spelled = json.dumps(markup).replace('"', '""')
    names = r'(""(?:name|device|file|function|source|kind|summary)"":)"".*?""(?=[,}])'
    text = re.sub(names, lambda match: match[1] + spelled, golden.read_text())
    page = report(write(text.replace('""used""', spelled), "<img src=x>.csv"))
    assert page.tags == report(golden).tags
    assert page.text.count(markup) >= 25
    assert "<img src=x>.csv" in page.text


def test_names_that_are_not_unicode(report, golden, write):
    page = report(write(golden.read_text().replace("train.py", "\\udcff.py"), "\udcfe.csv"))
    assert "\\udcff.py:8" in page.text


def test_no_findings_is_not_claimed_without_debug_mode(report, golden, write):
    rows = [row for row in golden.read_text().splitlines(True) if not row.startswith("finding")]
    assert "Findings 0 debug mode was on" in report(write("".join(rows))).text
    page = report(write("".join(rows).replace("true", "false")))
    assert "Findings \u2013 debug mode was off" in page.text


@pytest.mark.parametrize("rows", [2, 3, 5])
def test_the_start_of_a_recording(report, golden, write, rows):
    page = report(write("".join(golden.read_text().splitlines(True)[:rows])))
    assert "not finished" in page.text


def test_a_repeating_finding_does_not_hide_the_next(golden):
    trace = read_trace(golden)
    (finding,) = trace.findings
    repeats = [finding._replace(summary=f"number {n}") for n in range(500)]
    leak = finding._replace(kind="leak", summary="it keeps growing")
    page = Page(render(dataclasses.replace(trace, findings=[*repeats, leak]), "t"))
    assert page.tags.count("article") == 2
    assert "it keeps growing" in page.text


def test_the_map_shows_the_blocks_where_they_were(golden):
    trace = dataclasses.replace(
        read_trace(golden),
        duration=4,
        sizes=np.array([1024, 512, 2048]),
        born=np.array([0, 1, 2]),
        died=np.array([4, 3, 4]),
        addresses=np.array([4096 + 512, 4096 + 2048, 65536]),
        sites=np.array([1, 1, 2]),
        growth=[Growth(0, 65536, 2048), Growth(0, 4096, 4096), Growth(3, 8192, 4096)],
    )
    analysis = Analysis(trace)
    layout = analysis.layout(12)
    assert list(layout.blocks) == [FREE, 0, 0, FREE, 1, FREE, FREE, FREE, 2, 2, 2, 2]
    assert (list(layout.breaks), layout.largest_gap) == ([4096], 1536)
    held = [(each.bytes_at_peak, each.bytes_at_end, each.allocations) for each in analysis.groups]
    assert held == [(2048, 2048, 1), (1536, 1024, 2)]


def test_a_million_events_make_a_small_page_that_keeps_a_spike(golden):
    count, random = 500_000, np.random.default_rng(0)
    sizes = random.integers(1, 256, count)
    born = np.arange(count) + (np.arange(count) > 333_333)
    died = count + 1 + np.arange(count) - (np.arange(count) > 333_333)
    sizes[333_333], died[333_333] = 500 * MIB, 333_334
    addresses = np.arange(count) * 512
    addresses[333_333] = count * 512
    trace = dataclasses.replace(
        read_trace(golden),
        duration=2 * count,
        sizes=sizes,
        born=born,
        died=died,
        addresses=addresses,
        sites=random.integers(1, 3000, count),
        stacks={n: (SourceLine("f.py", n, "f", "x = g()"),) for n in range(1, 3000)},
        step_ends=list(range(0, 2 * count, 10)),
        growth=[Growth(0, n * 2 * MIB, 2 * MIB) for n in range(400)],
    )
    assert sum(Analysis(trace).timeline().live).max() == 500 * MIB + 333_333 * 256
    assert len(render(trace, "big.csv")) < MIB


def test_the_page_is_named_after_the_trace(command, golden, write):
    trace = write(golden.read_bytes(), "run.1.csv.gz")
    page = trace.with_name("run.1.html")
    assert command("report", trace) == (0, f"wrote {page}\n", "")
    assert page.read_text().lstrip().startswith("<!doctype html>")


def test_the_trace_is_never_overwritten(command, golden, write):
    trace = write(golden.read_bytes())
    status, _, errors = command("report", trace, "-o", trace)
    assert (status, trace.read_bytes()) == (1, golden.read_bytes())
    assert "is the trace itself" in errors


def test_a_failure_keeps_the_earlier_page(command, golden, write, monkeypatch):
    page, broken = write("earlier", "out.html"), write("op,id,bytes\nfree,1,\n")
    assert "line 2" in command("report", broken, "-o", page)[2]

    def fill_the_disk(path, data):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert f"No space left on device: '{page}'" in command("report", golden, "-o", page)[2]
    assert page.read_text() == "earlier"
    assert sorted(page.parent.iterdir()) == [page, broken]


def test_from_run_to_report_and_replay(report, command, host, write):
    program = write("import numpy as np\nweights = np.ones(1 << 20)\n", "train.py")
    trace = program.with_name("run.csv.gz")
    run = ["run", "--socket", host.socket, "--record", trace, program]
    subprocess.run([sys.executable, "-m", "arena_cli", *run], check=True)
    assert re.search(
        r"weights = np.ones\(1 << 20\).*train.py:2 in <module> 8 MiB", report(trace).text
    )
    replayed = json.loads(command("replay", trace, "--json", "--socket", host.socket)[1])
    assert replayed["peak_live_bytes"] == read_trace(trace).peak_live_bytes >= 8 * MIB
