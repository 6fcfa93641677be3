"""The short examples in the reference pages work."""

import arena_client as ac
from arena_client.runtime.suppressions import parse_rules
from tests.docs.pages import blocks, page


def test_the_suppression_file_is_valid():
    (text,) = blocks(page("docs/debugging.md", "Suppressing findings"), "conf")
    rules = parse_rules(text, "the page")
    assert [(rule.kind, rule.file) for rule in rules] == [
        ("leak", "loader.py"),
        ("uninitialised-read", "third party"),
    ]


def test_the_lifetimes_end_where_the_comments_say(shared_broker):
    (program,) = blocks(page("docs/concepts.md", "Lifetimes"), "python")
    with ac.connect(shared_broker("host").socket) as arena:
        names = {"arena": arena, "batches": [arena.zeros(4).read()]}
        exec(program, names)
        storages = ("weights", "x", "scores", "out")
        assert [name for name in storages if names[name].alive] == ["weights"]
