"""Takes a nested checkpoint apart into arrays and a structure, and puts it together again.

An array's key is its path, such as ``optimizer/state/0/exp_avg``. The structure is JSON, and
``CommitPublishRequest`` in arena.proto describes it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from arena_proto import limits

_DEEPEST = 32
_PLAIN = (type(None), str, bool, int, float)


class Flat(NamedTuple):
    arrays: dict[str, Any]
    structure: str  # empty if the checkpoint is a dict of arrays and nothing else


def flatten(contents: Mapping[str, Any]) -> Flat:
    arrays: dict[str, Any] = {}
    pairs = []
    for key, value in contents.items():
        limits.check_name(key, f"key {key!r:.60}")
        node = _add(value, key, arrays) if _is_numeric(value) else _describe(value, key, arrays, 1)
        pairs.append([key, node])
    flat = all(node == {"array": key} for key, node in pairs)
    return Flat(arrays, "" if flat else json.dumps({"dict": pairs}, separators=(",", ":")))


def _describe(value: Any, path: str, arrays: dict[str, Any], depth: int) -> object:
    """Return a value's part of the structure, and add the arrays in it to ``arrays``."""

    def inner(step: object, item: Any) -> object:
        return _describe(item, f"{path}/{step}", arrays, depth + 1)

    if depth > _DEEPEST:
        raise ValueError(f"cannot publish {path!r}: it is nested over {_DEEPEST} deep")
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        if odd := [key for key in value if type(key) not in _PLAIN]:
            raise TypeError(f"cannot publish {path!r}: key {odd[0]!r} is not text or a number")
        return {"dict": [[key, inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [inner(place, item) for place, item in enumerate(value)]}
    return _add(value, path, arrays)


def _add(array: Any, path: str, arrays: dict[str, Any]) -> object:
    if path in arrays:
        raise ValueError(f"cannot publish {path!r}: two arrays have that path")
    if len(arrays) == limits.ARRAYS:
        raise ValueError(f"a buffer holds at most {limits.ARRAYS} arrays")
    arrays[path] = array
    return {"array": path}


def _is_numeric(value: Any) -> bool:
    """Whether it is a number or a regular list of them, which at the top level is one array."""
    if not isinstance(value, list | tuple):
        return isinstance(value, int | float)
    import numpy as np

    try:
        return np.asarray(value).dtype.kind not in "OUS"
    except Exception:  # it is ragged, or its items refuse NumPy with their framework's own error
        return False


def rebuild(structure: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Undo ``flatten``.

    Raises:
        ValueError: The structure is not one that ``flatten`` makes.
    """
    try:
        return {**_build(json.loads(structure), arrays)} if structure else dict(arrays)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(repr(error)) from None


def _build(node: Any, arrays: Mapping[str, Any]) -> Any:
    match node:
        case {"array": str(key)}:
            return arrays[key]
        case {"dict": list(pairs)}:
            return {key: _build(value, arrays) for key, value in pairs}
        case {"list": list(items)}:
            return [_build(each, arrays) for each in items]
        case {"tuple": list(items)}:
            return tuple(_build(each, arrays) for each in items)
        case dict() | list():
            raise ValueError(f"{node!r:.60} is not a known kind of value")
    return node


def convert(value: Any, function: Callable[[Any], Any]) -> Any:
    """Copy nested dicts, lists and tuples, and apply a function to everything else in them."""
    if isinstance(value, dict):
        return {key: convert(each, function) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(convert(each, function) for each in value)
    return function(value)
