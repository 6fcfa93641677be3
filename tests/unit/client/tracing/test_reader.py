import contextlib
import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arena_cli.traces import FREED, TraceError, read_trace

HEADER = "op,id,bytes\n"
PLAIN = HEADER + "alloc,7,1048576\nstep,,\nalloc,1000,8\nfree,1000,\nstep,,\n"
STEPS = [[(0, 1048576)], [(1, 8), (1, FREED)]]
RECORDED = (
    "op,id,bytes,address,site,data\n"
    'version,1,,,,"{""name"":""n"",""device"":""host"",""debug"":false,""step"":0}"\n'
)


def resaved(text, columns=None, **dialect):
    out = io.StringIO()
    rows = csv.reader(io.StringIO(text))
    csv.writer(out, **dialect).writerows(map(columns or list, rows))
    return out.getvalue()


@pytest.mark.parametrize(
    ("name", "peak_live", "steps"),
    [
        ("bert_varlen", 574282496, 8),
        ("generate_kv", 143633920, 129),
        ("gpt2_adamw", 693897472, 4),
        ("resnet_sgd", 620578560, 4),
    ],
)
def test_the_real_traces_match_their_published_figures(real_traces, name, peak_live, steps):
    trace = read_trace(real_traces / f"{name}.csv.gz")
    assert (trace.peak_live_bytes, len(trace.steps()) - 1) == (peak_live, steps)


SPELLINGS = {
    "as is": PLAIN,
    "gzip under a plain name": gzip.compress(PLAIN.encode()),
    "gzip of utf-16": gzip.compress(PLAIN.encode("utf-16")),
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "big-endian mark": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "utf-32": PLAIN.encode("utf-32"),
    "utf-32 with no mark": PLAIN.encode("utf-32-be"),
    "a stray byte after a mark": b"\xef\xbb\xbfcaf\xe9\n" + PLAIN.encode(),
    "a coloured title": "\x1b[1mMy run\x1b[0m\n" + PLAIN,
    "blank lines first": "\n" * 1000 + PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "doubled cr": PLAIN.replace("\n", "\r\r\n"),
    "no last line end": PLAIN.rstrip(),
    "quoted": resaved(PLAIN, quoting=csv.QUOTE_ALL),
    "semicolons": resaved(PLAIN, delimiter=";"),
    "excel's hint": "sep=;\n" + resaved(PLAIN, delimiter=";"),
    "unicode text": resaved(PLAIN, delimiter="\t").encode("utf-16"),
    "reordered": resaved(PLAIN, lambda row: row[::-1]),
    "extra columns": resaved(PLAIN, lambda row: ["#1", *row, "café\nnoir"]).encode("cp1252"),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "short rows": PLAIN.replace(",,\n", "\n").replace(",\n", "\n"),
    "blank rows": PLAIN.replace("\n", "\n\n,,\n  \n"),
    "title and comments": "My run,,\n\n" + PLAIN + "# done\n",
    "capitals and spaces": PLAIN.upper().replace(",", " , "),
    "sizes on frees": PLAIN.replace("free,1000,", "free,1000,8"),
    "floats from pandas": PLAIN.replace("1000", "1000.0").replace(",8", ",8.0"),
}
# A line break inside the header's own cells is not something that a spreadsheet adds.
SPELLINGS["extra columns"] = SPELLINGS["extra columns"].replace(b"\nnoir", b"", 1)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_resaved_trace_reads_the_same(write, spelling):
    assert read_trace(write(SPELLINGS[spelling])).steps() == STEPS


def test_a_plain_file_under_a_gzip_name(write):
    assert read_trace(write(PLAIN, "trace.csv.gz")).steps() == STEPS


def test_operations_after_the_last_step_row_are_kept(write):
    assert read_trace(write(PLAIN + "free,7,\n")).steps() == [*STEPS, [(0, FREED)]]


def one_size(write, delimiter, *cells):
    rows = [HEADER.strip().split(","), *(["alloc", str(i), f'"{c}"'] for i, c in enumerate(cells))]
    return read_trace(write("\n".join(map(delimiter.join, rows)))).sizes[-1]


@pytest.mark.parametrize(
    ("delimiter", "cells", "size"),
    [
        (",", ["1,048,576"], 1048576),
        (",", ["1,048,576.00"], 1048576),
        (",", ["10,48,576"], 1048576),
        (",", ["1,000"], 1000),
        (",", ["1.048576E+06"], 1048576),
        (",", ["1.02400e3"], 1024),
        (",", ["+512."], 512),
        (";", ["1.048.576,00"], 1048576),
        (";", ["1.000"], 1000),
        (";", ["512,00"], 512),
        (";", ["1,048576E+06"], 1048576),
        (";", ["1'024"], 1024),
        (";", ["1\u202f024"], 1024),
        ("\t", ["1,024", "2,000"], 2000),
    ],
)
def test_exact_numbers_are_read(write, delimiter, cells, size):
    assert one_size(write, delimiter, *cells) == size


@pytest.mark.parametrize(
    ("delimiter", "cell", "cause"),
    [
        (",", "1.05E+06", "may have been rounded"),
        (",", "1.0245E+03", "not a whole number"),
        (",", "1.500", "not a whole number"),
        (",", "1,5", "not a whole number"),
        (",", "1_000", "not a whole number"),
        (",", "\u0661", "not a whole number"),
        (",", "nan", "not a whole number"),
        (",", "-4", "negative"),
        (",", "9" * 5000, "too long"),
        (",", str(1 << 60), "over the limit"),
        (",", "8.000", "could be 8 or 8000"),
        (";", "8,000", "could be 8 or 8000"),
        ("\t", "8,000", "could be 8 or 8000"),
    ],
    ids=lambda value: value[:20],
)
def test_doubtful_numbers_are_refused(write, delimiter, cell, cause):
    with pytest.raises(TraceError, match=f"line 2: .*{cause}"):
        one_size(write, delimiter, cell)


BROKEN = [
    ("", 1, "empty"),
    ("\n" * 1001 + PLAIN, 1, "over 1,000 blank lines"),
    (HEADER, 2, "no rows"),
    ("alloc,1,8\n" + PLAIN, 1, "header"),
    ("op,id\nalloc,1\n", 1, "no 'bytes' column"),
    ("op,id,bytes,id\n", 1, "more than one 'id'"),
    (b"PK\x03\x04 a workbook", 1, "save the trace as CSV"),
    (bytes(range(256)) * 9, 1, "header"),
    (PLAIN + "malloc,2,8\n", 7, "'malloc' is not alloc, free or step"),
    (PLAIN + "grow,,8\n", 7, "'grow' is not alloc, free or step"),
    (PLAIN + HEADER, 7, "'op' is not"),
    (PLAIN + ",2,8\n", 7, "op column is empty"),
    (PLAIN + "alloc,2", 7, "bytes column is empty"),
    (PLAIN + "alloc,2,1,024\n", 7, "more cells"),
    (PLAIN + "alloc,7,8\n", 7, "allocated before"),
    (PLAIN + "alloc,1000,8\n", 7, "allocated before"),
    (PLAIN + "\n\nfree,3,\n", 9, "never allocated"),
    (PLAIN + "free,1000,\n", 7, "freed twice"),
    (PLAIN + "free,7,12\n", 7, "freed as 12 bytes"),
    (PLAIN + 'alloc,"2,8\nstep,,\nstep,,\n', 7, "not closed"),
    (PLAIN + "x" * (1 << 20), 7, "too long"),
    ("bytes,id,op\n#N/A,1,alloc\n8,2,alloc\n", 2, "'#N/A' is not a whole number"),
    ('op,id,bytes,note\nalloc,1,8,"two\nlines"\nfree,2,,\n', 4, "never allocated"),
    (gzip.compress(PLAIN.encode())[:-4], 7, "cut short"),
    (gzip.compress(PLAIN.encode())[:-8] + bytes(8), 7, "damaged"),
    (PLAIN + "version,1,\n", 7, "must be the first row"),
    (RECORDED.replace("version,1", "version,0"), 2, "no format version 0"),
    (RECORDED.replace('""n""', "5"), 2, "no 'name' of type str"),
    (RECORDED + "alloc,1,8,4096,9,\n", 3, "site 9 has no site row"),
    (RECORDED + "site,1,,,,{\n", 3, "not JSON"),
    (RECORDED + "shrink,,8,4096,,\n", 3, "no segment"),
    (RECORDED + "grow,,4096,4096,,\ngrow,,4096,6000,,\n", 4, "overlaps"),
    (RECORDED + "swap,,,,,\n", 3, "not part of version 1"),
    (RECORDED + "end,,,,,\nstep,,,,,\n", 4, "after the trace's end"),
]


@pytest.mark.parametrize(("content", "line", "cause"), BROKEN, ids=[each[2] for each in BROKEN])
def test_a_broken_trace_is_refused_with_its_line(write, content, line, cause):
    with pytest.raises(TraceError, match=f"trace.csv, line {line}: .*{cause}"):
        read_trace(write(content))


def test_a_newer_version_is_refused_whatever_follows_its_number(write):
    with pytest.raises(TraceError, match=r"line 2: .*version 2.*upgrade"):
        read_trace(write("op,id,bytes,other\nversion,2,,?\n"))


@pytest.mark.parametrize("resave", [str, lambda text: resaved(text, delimiter=";")])
def test_version_1_stays_readable(golden, write, resave):
    trace = read_trace(write(resave(golden.read_text())))
    hidden = 3 << 20
    assert trace.complete
    assert trace.origin == ("train.py", "host", True, 0)
    assert trace.steps() == [
        [(0, 1000), (1, hidden), (2, 0), (1, FREED), (2, FREED)],
        [(3, hidden), (4, 0), (3, FREED), (4, FREED)],
    ]
    assert [each.nbytes >> 20 for each in trace.growth] == [2, 2, 4, -4, -2]
    assert trace.addresses[0] - trace.growth[0].address == 256
    allocated = (("train.py", 8, "<module>", "hidden = arena.alloc(3 << 20)"),)
    assert trace.stacks[trace.sites[1]] == allocated
    (finding,) = trace.findings
    assert (finding.kind, finding.time) == ("use-after-free", 9)
    assert list(finding.places) == ["allocated", "reclaimed", "used"]
    assert finding.places["allocated"] == allocated


@pytest.mark.parametrize("compress", [False, True])
def test_a_recording_cut_anywhere_gives_its_whole_rows(golden, write, compress):
    lines = golden.read_bytes().splitlines(keepends=True)
    pack = gzip.compress if compress else bytes
    start, rest = pack(b"".join(lines[:2])), pack(b"".join(lines[2:-1]))
    whole, counts = read_trace(golden), []
    for length in range(2, len(rest), 1 if compress else 5):
        trace = read_trace(write(start + rest[:length]))
        assert not trace.complete
        assert list(trace.sizes) == list(whole.sizes[: trace.block_count])
        assert list(trace.addresses) == list(whole.addresses[: trace.block_count])
        counts.append(trace.duration)
    assert counts == sorted(counts)
    assert counts[-1] == whole.duration


def test_a_recording_cut_inside_a_gzip_signature(write):
    assert not read_trace(write(gzip.compress(RECORDED.encode()) + b"\x1f")).complete


def test_damage_gives_a_trace_or_a_trace_error(golden, write):
    original = golden.read_bytes()

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, len(original)), st.integers(0, 30), st.binary(max_size=4))
    def check(at, removed, added):
        with contextlib.suppress(TraceError):
            trace = read_trace(write(original[:at] + added + original[at + removed :]))
            assert sum(map(len, trace.steps())) == trace.duration

    check()
