"""What a program's source says about a growing call site."""

from __future__ import annotations

import ast
import linecache

from arena_core.findings import Frame, Place


def _nodes(file: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except (SyntaxError, ValueError):
        return []


def in_comprehension(place: Place) -> bool:
    return bool(place) and any(
        isinstance(node, ast.ListComp | ast.DictComp)
        and node.lineno <= place[0].line <= (node.end_lineno or 0)
        for node in _nodes(place[0].file)
    )


def accumulating_place(created: Place) -> Place:
    """Return the ``+=`` that adds to a tensor in place, if there is one, or else ``created``."""
    if not created:
        return created
    file, line, function = created[0]
    nodes = _nodes(file)
    names = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and node.lineno == line
        for target in node.targets
    }
    lines = [
        node.lineno
        for node in nodes
        if isinstance(node, ast.AugAssign)
        and isinstance(node.op, ast.Add)
        and ast.unparse(node.target) in names
        and node.lineno > line
    ]
    if not lines:
        return created
    for node in nodes:  # the walk meets outer functions first
        if isinstance(node, ast.FunctionDef) and node.lineno <= min(lines) <= (
            node.end_lineno or 0
        ):
            function = node.name
    return (Frame(file, min(lines), function),)
