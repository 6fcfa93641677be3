"""Makes NumPy, CuPy and PyTorch allocate from an arena. docs/frameworks.md describes the result."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

from arena_client.hooks import cupy, growth, numpy, torch, torch_cpu
from arena_core.errors import ArenaError

if TYPE_CHECKING:
    from arena_client.arena import Arena

__all__ = ["cupy", "growth", "numpy", "serves_private_pages", "torch", "torch_cpu", "use"]

_HOOKS = {"numpy": numpy.use, "cupy": cupy.use, "torch": torch.use}


def use(arena: Arena, framework: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the framework allocates from the arena.

    Raises:
        ArenaError: The hook cannot apply. The message says why.
    """
    if not isinstance(framework, str) or framework not in _HOOKS:
        raise ValueError(f"use() takes 'numpy', 'cupy' or 'torch', not {framework!r}")
    arena._require_open()
    if arena.mode != "lease":
        raise ArenaError(f"the {framework} hook needs an arena in lease mode, and this one is rpc")
    if framework == "numpy" and arena.device != "host":
        raise ArenaError(
            f"NumPy needs host memory, and this arena is on {arena.device}; open another with "
            "device='host'"
        )
    if framework == "cupy" and arena.device == "host":
        raise ArenaError(
            "the cupy hook replaces a CUDA allocator, and this arena is on the host; "
            "storage.numpy() and storage.torch() view host memory"
        )
    on_cpu = framework == "torch" and arena.device == "host"
    return _Use(framework, (torch_cpu.use if on_cpu else _HOOKS[framework])(arena))


def serves_private_pages(arena: Arena) -> bool:
    """Return whether the caller's NumPy arrays or CPU tensors go to this arena."""
    return numpy.serves(arena) or torch_cpu.serves(arena)


class _Use(contextlib.AbstractContextManager[None]):
    """Complains if it is never entered, since ``arena.use(name)`` alone looks like a switch."""

    def __init__(self, framework: str, context: contextlib.AbstractContextManager[None]) -> None:
        self._framework = framework
        self._context = context
        self._entered = False

    def __enter__(self) -> None:
        if self._entered:
            raise ArenaError("the result of use() is entered once; call use() again")
        self._entered = True
        self._context.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._context.__exit__(*raised)

    def __del__(self) -> None:
        if not self._entered:
            message = f"arena.use({self._framework!r}) did nothing: it needs a with statement"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
