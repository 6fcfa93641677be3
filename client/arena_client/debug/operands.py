"""Finds the values that a running line of the program works on, without running any of its code."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from arena_client.runtime.call_sites import is_users_file
from arena_core.findings import Frame, Place

_METADATA = frozenset({"shape", "dtype", "size", "ndim", "nbytes", "itemsize", "strides", "flags"})


def users_frame(frames: Iterable[tuple[FrameType, int]]) -> tuple[FrameType, Place] | None:
    """Return the first frame that is not in a library, and its place. Each comes with its line."""
    for frame, line in frames:
        code = frame.f_code
        if is_users_file(code.co_filename):
            return frame, (Frame(code.co_filename, line, code.co_name),)
    return None


def expressions_at(place: Frame) -> list[ast.expr]:
    """Return the expressions of the innermost statement on a line, without those of its body."""
    around = [
        node
        for node in _statements(place.file)
        if node.lineno <= place.line <= (node.end_lineno or node.lineno)
    ]
    children = ast.iter_child_nodes(around[-1]) if around else ()
    return [child for child in children if isinstance(child, ast.expr)]


@functools.lru_cache(maxsize=16)
def _statements(file: str) -> list[ast.stmt]:
    """Return a file's statements, the outermost first."""
    tree = ast.parse("".join(linecache.getlines(file)))
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def operands(expressions: Iterable[ast.AST], frame: FrameType) -> Iterator[Any]:
    """Yield what the expressions name. Of ``buffer[:count]``, that is only the slice."""
    names = ChainMap(frame.f_locals, frame.f_globals)
    pending = list(expressions)
    while pending:
        node = pending.pop()
        if isinstance(getattr(node, "ctx", None), ast.Store) or _needs_no_elements(node):
            continue
        try:
            yield _value(node, names)
        except (LookupError, AttributeError, TypeError, ValueError):
            # An index that cannot be followed may select any part, so only the index counts.
            is_index = isinstance(node, ast.Subscript)
            pending += [node.slice] if is_index else ast.iter_child_nodes(node)  # type: ignore[attr-defined]


def _needs_no_elements(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="len" | "id" | "type")):
            return True
        case ast.Attribute(attr=name):
            return name in _METADATA
    return False


def _value(node: ast.AST | None, names: Mapping[str, Any]) -> Any:
    match node:
        case None:
            return None
        case ast.Name(id=name):
            return names[name]
        case ast.Attribute(value=owner, attr=name):
            found = inspect.getattr_static(_value(owner, names), name)
            if hasattr(type(found), "__get__"):
                raise TypeError("a method or a property would have to be run")
            return found
        case ast.Subscript(value=owner, slice=index):
            container = _value(owner, names)
            if type(container) not in (list, tuple, dict, sys.modules["numpy"].ndarray):
                raise TypeError("its __getitem__ would have to be run")
            return container[_index(index, names)]
    return ast.literal_eval(node)


def _index(node: ast.expr | None, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Tuple(elts=parts):
            return tuple(_index(part, names) for part in parts)
        case ast.Slice(lower=lower, upper=upper, step=step):
            return slice(*(_index(part, names) for part in (lower, upper, step)))
    index = _value(node, names)
    if index is None or index is ... or isinstance(index, int | str | sys.modules["numpy"].integer):
        return index
    raise TypeError("an array of indices may itself hold poison")
