"""Gives an attached buffer's arrays to PyTorch."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from arena_client.buffers import nesting
from arena_client.memory.storage import Storage
from arena_core.sizes import KIB

# A module's buffers up to this size are copied. Those that a forward pass writes to are vectors of
# statistics, while large ones are constants, such as masks and quantized weights.
_LARGEST_COPY = 256 * KIB


class Copies:
    """The tensors that modules hold in place of a read-only view, which a refresh must update."""

    def __init__(self) -> None:
        self._sources: list[tuple[weakref.ref[Any], Storage]] = []

    def add(self, storage: Storage) -> Any:
        copy = storage.torch().clone()
        self._sources.append((weakref.ref(copy), storage))
        return copy

    def update(self) -> bool:
        """Copy again into those that are still in use, and return whether there are any."""
        self._sources = [
            (reference, x) for reference, x in self._sources if reference() is not None
        ]
        for reference, storage in self._sources:
            if (copy := reference()) is not None:
                copy.data.copy_(storage.torch())
        return bool(self._sources)


def as_tensors(contents: dict[str, Any], *, copy: bool) -> dict[str, Any]:
    made: dict[object, Any] = {}  # so that tied arrays give one tensor

    def tensor(value: Any) -> Any:
        if not isinstance(value, Storage):
            return value
        if (place := (value.ptr, value.shape, value.dtype)) not in made:
            made[place] = value.torch().clone() if copy else value.torch()
        return made[place]

    converted: dict[str, Any] = nesting.convert(contents, tensor)
    return converted


def load(module: Any, contents: dict[str, Any], strict: bool, copies: Copies) -> None:
    import torch

    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"load_into() takes a torch.nn.Module, not {type(module).__name__}; an optimizer "
            "writes to its state, so give its load_state_dict() the result of torch(copy=True)"
        )
    if not isinstance(contents, dict):
        raise TypeError(f"load_into() needs a state dict, not a {type(contents).__name__}")
    own = module.state_dict(keep_vars=True)
    # A tensor that the module has under several keys needs to be published under only one.
    sources = {
        id(old): contents[key]
        for key, old in own.items()
        if torch.is_tensor(old) and isinstance(contents.get(key), Storage)
    }
    _check_fit(own, contents, sources, strict)

    def replacement(old: Any, storage: Storage) -> Any:
        if isinstance(old, torch.nn.Parameter):
            old.requires_grad_(False)  # load_state_dict() gives this setting to the replacement
            return torch.nn.Parameter(storage.torch(), requires_grad=False)
        return copies.add(storage) if storage.nbytes <= _LARGEST_COPY else storage.torch()

    with torch.inference_mode(False):
        olds = {id(old): old for old in own.values() if id(old) in sources}
        news = {place: replacement(old, sources[place]) for place, old in olds.items()}
        state = {key: news[id(old)] for key, old in own.items() if id(old) in news}
        extras = {key: contents[key] for key in own if key in contents and key not in state}
        # The module's own state fills in for absent keys, which some modules would otherwise reset.
        own.update(state | as_tensors(extras, copy=True))
        module.load_state_dict(own, assign=True)


def _check_fit(
    own: Mapping[str, Any], contents: Mapping[str, Any], sources: Mapping[int, Any], strict: bool
) -> None:
    problems = [
        f"{key!r} has shape {list(given.shape)}, and the module's has {list(own[key].shape)}"
        for key, given in contents.items()
        if isinstance(given, Storage) and getattr(own.get(key), "shape", given.shape) != given.shape
    ]
    if strict:
        absent = (key for key in own if key not in contents and id(own[key]) not in sources)
        problems += (f"{key!r} is not in the buffer" for key in absent)
        problems += (f"{key!r} is not in the module" for key in contents if key not in own)
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"the buffer does not fit the module: {'; '.join(problems[:5])}{more}")
