"""Finds tensors whose autograd graphs keep growing, as a running loss's does.

Such a graph may hold almost no tensor memory, so it is measured in nodes.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from arena_core import _native

_MOST_NODES = 100_000  # that one look visits
_MOST_TRIED = 300  # of the oldest nodes, to see whether a backward pass could still use them
_GROWN = 1.25
_MANY_TENSORS = 8


@dataclass(frozen=True)
class Keeper:
    """A call site whose tensors still hold their earlier graph, and have added to it."""

    site: int
    nodes: int
    spent: bool  # the earlier graph could not be differentiated any more, so nothing needs it


@dataclass(frozen=True)
class _Graph:
    nodes: int
    newest: int  # autograd numbers its nodes in the order of their creation
    spent: bool


class GraphWatch:
    def __init__(self, sites_at: Callable[[list[int]], list[int]]) -> None:
        self._sites_at = sites_at
        self._earlier: dict[int, _Graph] = {}

    def look(self, torch: Any) -> list[Keeper]:
        """Measure each site's graphs, and return the sites whose graphs have grown."""
        keepers: list[Keeper] = []
        graphs: dict[int, _Graph] = {}
        seen: set[Any] = set()
        for site, tensors in self._tensors_with_graphs(torch).items():
            nodes = sorted(_reach([each.grad_fn for each in tensors], seen), key=_number)
            if not nodes:
                continue
            graphs[site] = _Graph(len(nodes), _number(nodes[-1]), _spent(nodes[:_MOST_TRIED]))
            earlier = self._earlier.get(site)
            if not earlier or sum(_number(n) <= earlier.newest for n in nodes) < earlier.nodes / 2:
                continue
            if len(nodes) < _GROWN * earlier.nodes:
                graphs[site] = _Graph(earlier.nodes, earlier.newest, graphs[site].spent)
            # A large tensor with a growing graph is a forward pass that is under way.
            elif earlier.spent or tensors[0].numel() == 1 or _separate(tensors, len(nodes)):
                keepers.append(Keeper(site, len(nodes), earlier.spent))
        self._earlier = graphs
        return keepers

    def _tensors_with_graphs(self, torch: Any) -> dict[int, list[Any]]:
        """Group this arena's tensors by site. The site with the newest tensor comes first."""
        found = []
        for tensor in _native.instances((torch.Tensor,), False):
            with contextlib.suppress(RuntimeError):  # a sparse or wrapped tensor has no address
                if tensor.grad_fn is not None:
                    start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
                    found.append((_number(tensor.grad_fn), max(int(start), 0), tensor))
        found.sort(key=lambda each: each[0], reverse=True)
        sites = self._sites_at([start for _, start, _ in found])
        by_site = defaultdict(list)
        for site, (_, _, tensor) in zip(sites, found, strict=True):
            if site:
                by_site[site].append(tensor)
        return by_site


def _separate(tensors: Sequence[Any], nodes: int) -> bool:
    """Return whether many tensors have graphs of their own, unlike the layers of one pass."""
    newest = len(_reach([tensors[0].grad_fn], set()))
    return len(tensors) >= _MANY_TENSORS and _MANY_TENSORS * newest <= nodes


def _number(node: Any) -> int:
    return int(node._sequence_nr())  # noqa: SLF001


def _reach(pending: list[Any], seen: set[Any]) -> list[Any]:
    """Return the operators' nodes that ``pending`` leads to, apart from those already seen."""
    nodes = []
    while pending and len(seen) < _MOST_NODES:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if inputs := node.next_functions:  # a leaf's node has none, and is shared
                nodes.append(node)
                pending.extend(each for each, _ in inputs)
    return nodes


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _spent(nodes: Sequence[Any]) -> bool:
    """Return whether a saved tensor has been freed by a backward pass, or changed in place."""
    try:
        for node in nodes:
            kind: type = type(node)
            for name in _saved_names(kind):
                # Unpacking would run a hook, which may recompute a checkpoint or load from disk.
                if getattr(getattr(node, name), "unpack_hook", True) is None:
                    getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False
