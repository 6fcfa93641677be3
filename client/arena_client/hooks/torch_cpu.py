"""The hook for PyTorch's CPU tensors. The allocator is native: core/native/hooks/torch_cpu.cpp."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from arena_client.hooks.growth import make_room
from arena_core import _native
from arena_core.errors import ArenaError

if TYPE_CHECKING:
    from arena_client.arena import Arena
    from arena_core.findings import Place

_IMPOSSIBLE_BYTES = 1 << 62

# PyTorch has one CPU allocator for the whole process. The last of these arenas serves it.
_users: list[Arena] = []
_changing = threading.RLock()


def serves(arena: Arena) -> bool:
    """Return whether new CPU tensors go to this arena."""
    return _users[-1:] == [arena]


@contextlib.contextmanager
def use(arena: Arena) -> Iterator[None]:
    """Serve every thread until the block ends."""
    install(arena)
    try:
        yield
    finally:
        uninstall(arena)


def install(arena: Arena) -> None:
    """Serve every thread from now on.

    Raises:
        ArenaError: This PyTorch cannot be hooked. The message says why.
    """
    with _changing:
        _replace_allocator()
        _users.append(arena)
        _serve_last()


def uninstall(arena: Arena) -> None:
    """Undo the arena's latest ``install``, if it has one. Its tensors stay valid."""
    with _changing:
        if places := [n for n, each in enumerate(_users) if each is arena]:
            del _users[places[-1]]
            _serve_last()


def allocating_places(arena: Arena) -> set[Place]:
    """Return where CPU tensors were allocated, if the arena records call sites."""
    return set(map(arena._reporter.place, _native.torch_cpu_sites(arena)))


def _serve_last() -> None:
    arena = _users[-1] if _users else None
    _native.serve_torch_cpu(arena, _grower(arena) if arena else None)


def _grower(arena: Arena) -> Callable[[int, int], None]:
    usual_words = _replace_allocator()

    def grow(size: int, stream: int) -> None:
        try:
            make_room(arena, size, stream, private=True)
        except ArenaError as refusal:
            # Libraries that look for a batch size that fits match PyTorch's own words.
            words = usual_words.replace(str(_IMPOSSIBLE_BYTES), str(size))
            raise ArenaError(f"{words}. arena-broker: {refusal}") from None

    return grow


@functools.cache
def _replace_allocator() -> str:
    """Install the native allocator, and return how PyTorch refuses ``_IMPOSSIBLE_BYTES``."""
    try:
        import torch
    except ImportError as error:
        raise ArenaError(f"PyTorch cannot be imported: {error}") from error
    try:
        torch.UntypedStorage(_IMPOSSIBLE_BYTES, device="cpu")
    except RuntimeError as refusal:
        usual_words = str(refusal).splitlines()[0].rstrip(". ")
    bundled = Path(torch.__file__).parent / "lib" / "libc10.so"
    libc10 = str(bundled) if bundled.exists() else bundled.name
    try:
        _native.install_torch_cpu(libc10, torch.default_generator._cdata)
    except RuntimeError as reason:
        raise ArenaError(
            f"the CPU allocator of PyTorch {torch.__version__} cannot be replaced: {reason}"
        ) from None
    return usual_words
