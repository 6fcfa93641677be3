"""Suppression files, and the flags of ``run`` that steer debug mode."""

import json
import random
import re

import pytest

from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.suppressions import (
    MOST_BYTES,
    MOST_RULES,
    Suppressions,
    parse_rules,
    read_rules,
)
from arena_core.findings import Finding, Frame, LibraryCall
from tests.support.programs import run

READ_AT = LibraryCall([Frame("/my work/[v2]/train.py", 30, "main")])
READ_AT.inside = Frame("/env/site-packages/sklearn/base.py", 7, "_fit")
FINDING = Finding(
    "uninitialised-read", "", allocated=(Frame("/w/data/loader.py", 12, "load_all"),), used=READ_AT
)
CLEAN = "version 1\nleak file=loader.py  # a cache\n* function=warm_up at=read\n"


@pytest.mark.parametrize(
    ("rule", "applies"),
    [
        ("uninitialised-read", True),
        ("Uninitialized-Read: FILE = loader.py", True),
        ("leak", False),
        ("leak file=loader.py", False),
        ("* file=./data/loader.py:12", True),
        ("* file=loader.py:13", False),
        ("* file=oader.py", False),
        (r"* file=data\*.py", True),
        ("* file=sklearn/ function=_fit()", True),
        ("* file=sklearn function=main", False),
        ("* function:load_*", True),
        ("* function=load", False),
        ("* file=loader.py at=allocated", True),
        ("* file=loader.py at=read", False),
        ('* file="my work/[v2]" # quoted', True),
        ("* file=\u201cmy work\u201d", True),
        ("* file='my # work'", False),
    ],
)
def test_what_a_rule_matches(rule, applies):
    log = FindingsLog()
    log.suppressions = Suppressions(parse_rules(rule, "rules"))
    log.note(FINDING), log.note(FINDING)
    assert bool(log.found) != applies
    assert log.suppressions.describe() == ["1 finding was suppressed by rules"] * applies


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("version 2", "reads version 1, not '2'"),
        ("leaks", "not 'leaks'"),
        ("leak loader.py", "expected file=PATH"),
        ("leak file=my loader.py", "not 'loader.py'"),
        ("leak file= function=f", "expected file=PATH"),
        ("leak file=a file=b", "once each"),
        ("leak file=a.py, function=f", "not 'a.py,'"),
        ("leak file=../a.py", "the end of a path"),
        ("leak file=a.py:3-9", "PATH:LINE"),
        ("leak function=Model.fit", "no class"),
        ("leak file=a at=home", "at= takes"),
        ("*", "needs file="),
        ("\x1b[2J", r"not '\x1b[2J'"),
        pytest.param("leak file=" + "a" * 1000, "1,000 characters", id="long"),
    ],
)
def test_a_mistake_is_named_with_its_line(line, cause):
    with pytest.raises(ValueError, match=f"^rules, line 3: .*{re.escape(cause)}"):
        parse_rules(f"leak\n\n{line}", "rules")


def test_files_as_people_save_them(tmp_path):
    def read(data):
        path.write_bytes(data)
        return read_rules(path)

    path = tmp_path / "rules"
    clean = read(CLEAN.encode())
    assert [rule[1:] for rule in clean] == [
        ("leak", "loader.py", 0, "", ""),
        ("", "", 0, "warm_up", "used"),
    ]
    assert read(CLEAN.encode("utf-8-sig")) == clean
    assert read(CLEAN.replace("a cache", "café").encode("cp1252")) == clean
    for old, new in ("\n", "\r\n"), ("\n", "\r"), ("\n", " \n\n\t"), (" ", "\u00a0"), (" ", "\t"):
        assert read(CLEAN.replace(old, new).encode()) == clean
    for data, cause in [
        (CLEAN.encode("utf-16"), "line 1: this is not UTF-8"),
        ("leak file=café".encode("cp1252"), "line 1: this is not UTF-8"),
        (b"\n" * (MOST_BYTES + 1), "over the limit of 256 KiB"),
        (b"leak\n" * (MOST_RULES + 1), "line 1001: a file may have 1,000 rules"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(data)
    with pytest.raises(ValueError, match=r"cannot read .*: Is a directory"):
        read_rules(tmp_path)


def test_a_damaged_file_is_read_or_refused_by_line(tmp_path):
    chance, path, outcomes = random.Random(12), tmp_path / "rules", set()
    pieces = [b"", b"\0", b"\xff", b"\x1b", b"\n", *(bytes([each]) for each in b"\"'#=:*?[/\\ 9")]
    for _ in range(2000):
        data = bytearray(CLEAN.encode())
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(data))
            data[at : at + chance.randint(0, 3)] = chance.choice(pieces)
        path.write_bytes(data)
        try:
            rules = read_rules(path)
        except ValueError as error:
            line = int(re.match(rf"{re.escape(str(path))}, line (\d+): ", str(error))[1])
            assert str(error).isprintable() and data.split(b"\n")[line - 1].strip()
            outcomes.add("refused")
        else:
            assert len(rules) <= data.count(b"\n") + 1
            assert not Suppressions(rules).apply_to(Finding("overrun", "with no places"))
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


PROGRAM = """
import ctypes
import numpy as np
import arena_client as ac
from arena_client.runtime.base import existing_runtimes

def overrun(x):
    ctypes.memset(x.ctypes.data + x.nbytes, 1, 1)

def known(n):
    overrun(np.ones(n))

for n in range(1, 4):
    known(n)
with ac.spawn("host") as own, own.use("numpy"):  # it would raise a finding when it closes
    known(5)
overrun(x := np.ones(7))
print(ac.explain(x).allocated[0].line, existing_runtimes()[-1].engine.policy.quarantine_bytes)
"""


def test_run_counts_what_it_suppresses_and_reports_the_rest(tmp_path):
    (tmp_path / "job.py").write_text(PROGRAM)
    (tmp_path / "job.supp").write_text("overrun function=known")
    flags = "--suppress=job.supp", "--quarantine=3MiB", "--findings=found.json"
    done = run(*flags, "job.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.split()) == (3, ["17", str(3 << 20)]), done.stderr
    assert "2 findings were suppressed by job.supp" in done.stderr
    (finding,) = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert finding["allocated"][0]["line"] == 17

    done = run("--suppress=job.py", "job.py", cwd=tmp_path)
    assert done.returncode == 2 and "job.py, line 2: a rule starts with" in done.stderr


SUITE = """
import ctypes
import numpy as np

kept = []

def test_first():
    kept.append(x := np.ones(4))
    ctypes.memset(x.ctypes.data + x.nbytes, 1, 1)

def test_second():
    ctypes.memset(np.ones(4).ctypes.data, 1, 1)

def test_innocent():
    kept.clear()
"""


def test_under_run_a_finding_names_its_test(tmp_path):
    (tmp_path / "test_job.py").write_text(SUITE)
    done = run("--findings=found.json", "-m", "pytest", "-q", cwd=tmp_path)
    assert done.returncode == 3 and "3 passed" in done.stdout, done.stdout + done.stderr
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert [(each["kind"], each["test"]) for each in findings] == [
        ("overrun", "test_job.py::test_first"),
        ("stale-write", "test_job.py::test_second"),
    ]
    assert "during test_job.py::test_first" in done.stderr
