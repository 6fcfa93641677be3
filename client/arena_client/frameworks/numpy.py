"""The NumPy hook. The handler itself is native: core/native/hooks/numpy.cpp."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import logging
from collections.abc import Iterator

from arena_client.runtime.lease import LeaseRuntime
from arena_core import _native
from arena_core.errors import ArenaError

_log = logging.getLogger("arena")

# Follows NumPy's own choice of handler, which is a context variable too.
_serving: contextvars.ContextVar[LeaseRuntime | None] = contextvars.ContextVar(
    "arena_numpy", default=None
)


def serves(runtime: LeaseRuntime) -> bool:
    """Return whether the caller is inside ``arena.use("numpy")``."""
    return _serving.get() is runtime


@contextlib.contextmanager
def use(runtime: LeaseRuntime) -> Iterator[None]:
    """Serve this thread, and the asyncio tasks that it starts meanwhile."""
    api, outer = _c_api(), _serving.get()
    previous = _native.set_numpy_handler(api, _handler(api, runtime))
    _serving.set(runtime)
    try:
        yield
    finally:
        _serving.set(outer)
        _native.set_numpy_handler(api, previous)


def install(runtime: LeaseRuntime) -> None:
    """Serve every thread from now on."""
    api = _c_api()
    _native.set_default_numpy_handler(api, _handler(api, runtime))


def _c_api() -> object:
    version = importlib.import_module("numpy").__version__
    package = "core" if version.startswith("1.") else "_core"
    return importlib.import_module(f"numpy.{package}._multiarray_umath")._ARRAY_API  # noqa: SLF001


def _handler(api: object, runtime: LeaseRuntime) -> object:
    def grow(size: int, stream: int) -> None:
        try:
            runtime.make_room(size, stream, private=True)
        except ArenaError as refusal:
            if runtime.heap.usable:  # NumPy raises a MemoryError of its own, with no reason in it
                _log.warning("NumPy was refused memory: %s", refusal)
            raise

    return _native.numpy_handler(api, runtime, grow)
