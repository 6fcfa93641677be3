"""The hook for PyTorch's CPU tensors. The allocator is native: core/native/hooks/torch_cpu.cpp."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

from arena_client.frameworks.torch import symbols
from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native
from arena_core.errors import ArenaError

_IMPOSSIBLE_BYTES = 1 << 62

# PyTorch has one CPU allocator for the whole process. The last of these arenas serves it.
_installed: list[LeaseRuntime] = []
_lock = threading.RLock()


def serves(runtime: LeaseRuntime) -> bool:
    """Return whether new CPU tensors go to this arena."""
    return _installed[-1:] == [runtime]


@contextlib.contextmanager
def use(runtime: LeaseRuntime) -> Iterator[None]:
    """Serve every thread until the block ends."""
    install(runtime)
    try:
        yield
    finally:
        uninstall(runtime)


def install(runtime: LeaseRuntime) -> None:
    """Serve every thread from now on.

    Raises:
        ArenaError: This PyTorch cannot be hooked. The message says why.
    """
    with _lock:
        _replace_allocator()
        _installed.append(runtime)
        _serve_last()


def uninstall(runtime: LeaseRuntime) -> None:
    """Undo the arena's latest ``install``, if it has one. Its tensors stay valid."""
    with _lock:
        if places := [n for n, each in enumerate(_installed) if each is runtime]:
            del _installed[places[-1]]
            _serve_last()


def _serve_last() -> None:
    runtime = _installed[-1] if _installed else None
    _native.serve_torch_cpu(runtime, functools.partial(_grow, runtime) if runtime else None)


def _grow(runtime: LeaseRuntime, size: int, stream: int) -> None:
    try:
        runtime.make_room(size, stream, private=True)
    except ArenaError as refusal:
        # Libraries that look for a batch size that fits match PyTorch's own words.
        words = _replace_allocator().replace(str(_IMPOSSIBLE_BYTES), str(size))
        raise ArenaError(f"{words}. arena-broker: {refusal}") from None


@functools.cache
def _replace_allocator() -> str:
    """Install the native allocator, and return how PyTorch refuses ``_IMPOSSIBLE_BYTES``."""
    import torch

    try:
        torch.UntypedStorage(_IMPOSSIBLE_BYTES, device="cpu")
    except RuntimeError as refusal:
        usual_words = str(refusal).splitlines()[0].rstrip(". ")
    libc10 = symbols.library_path(torch, "libc10.so")
    try:
        _native.install_torch_cpu(libc10, torch.default_generator._cdata)
    except RuntimeError as reason:
        raise ArenaError(
            f"the CPU allocator of PyTorch {torch.__version__} cannot be replaced: {reason}"
        ) from None
    return usual_words
