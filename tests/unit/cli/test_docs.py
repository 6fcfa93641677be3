"""The manual's links lead somewhere, and its examples run."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import arena_client as ac

ROOT = Path(__file__).parents[3]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    *MANUAL,
    *sorted(ROOT.glob("deploy/**/README.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_example_ends_as_it_says():
    (program,) = python_blocks("README.md")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "0.0\n"
    assert re.search(r"UseAfterFreeError: .* reclaimed by the end of step 2", done.stderr)


def test_the_protocol_example_runs(shared_broker):
    (program,) = python_blocks("docs/protocol.md")
    program = f"socket_path = {str(shared_broker('host').socket)!r}\n{program}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "b'hello'\nTrue\n", done.stderr


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs/api.md").read_text()
    members = [name for kind in (ac.Arena, ac.Storage) for name in dir(kind) if name[0] != "_"]
    fields = [field.name for field in dataclasses.fields(ac.Stats)]
    assert [name for name in members + fields if not re.search(rf"`{name}[`(]", text)] == []


def test_every_daemon_flag_is_in_the_configuration_page():
    command = [sys.executable, "-m", "arena_cli", "--help"]
    usage = subprocess.run(command, capture_output=True, text=True).stdout.split("\n\n")[0]
    flags = set(re.findall(r"--(?:no-)?([a-z-]+)", usage)) - {"version"}
    text = (ROOT / "docs/configuration.md").read_text()
    assert flags == set(re.findall(r"^\| `--(?:no-)?([a-z-]+)", text, re.M))


def test_every_option_of_run_is_in_its_page():
    command = [sys.executable, "-m", "arena_cli", "run", "--help"]
    usage = subprocess.run(command, capture_output=True, text=True).stdout
    options = set(re.findall(r"^  (--[a-z=-]+)", usage, re.M))
    cells = re.findall(r"^\| (`--.*?) \| ", (ROOT / "docs/run.md").read_text(), re.M)
    assert options == set(re.findall(r"--[a-z=-]+", " ".join(cells)))


def test_every_make_target_is_in_the_development_page():
    targets = set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))
    text = (ROOT / "docs/development.md").read_text()
    assert targets == set(re.findall(r"`make ([a-z-]+)", text))


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 20_000
