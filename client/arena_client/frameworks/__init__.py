"""Makes NumPy, CuPy and PyTorch allocate from an arena. docs/frameworks.md describes the result."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from typing import Any

from arena_client.frameworks import cupy, numpy
from arena_client.frameworks.torch import checks, cpu, cuda
from arena_client.runtime.base import Runtime
from arena_client.runtime.lease import LeaseRuntime
from arena_core.errors import ArenaError
from arena_core.interrupts import uninterrupted_methods

_TITLES = {"numpy": "NumPy", "cupy": "CuPy", "torch": "PyTorch"}
_HOST_HOOKS = {"numpy": numpy.use, "torch": cpu.use}
_GPU_HOOKS = {"cupy": cupy.use, "torch": cuda.use}


def use(runtime: Runtime, framework: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the framework allocates from the arena.

    Raises:
        ArenaError: The hook cannot apply. The message says why.
    """
    if not isinstance(framework, str) or framework not in _TITLES:
        raise ValueError(f"use() takes 'numpy', 'cupy' or 'torch', not {framework!r}")
    runtime.require_open()
    if not isinstance(runtime, LeaseRuntime):
        raise ArenaError(f"the {framework} hook needs an arena in lease mode, and this one is rpc")
    hooks = _HOST_HOOKS if runtime.device.host_addressable else _GPU_HOOKS
    if framework in hooks:
        hook = hooks[framework](runtime)
        checked = framework == "torch" and runtime.debug
        return _Use(framework, checks.use(runtime, hook) if checked else hook)
    if framework == "numpy":
        raise ArenaError(
            f"NumPy needs host memory, and this arena is on {runtime.device.name}; open another "
            "with device='host'"
        )
    raise ArenaError(
        "the cupy hook replaces a CUDA allocator, and this arena is on the host; "
        "storage.numpy() and storage.torch() view host memory"
    )


def reserve(runtime: Runtime, size: int) -> None:
    """Reserve private pages if the caller's arrays or CPU tensors go here, and else shared ones."""
    runtime.require_open()
    if isinstance(runtime, LeaseRuntime) and (numpy.serves(runtime) or cpu.serves(runtime)):
        runtime.engine.reserve(size, private=True)
    else:
        runtime.engine.reserve(size)


@uninterrupted_methods()
class _Use(contextlib.AbstractContextManager[None]):
    """Warns if it is never entered, since ``arena.use(name)`` alone looks like a switch."""

    def __init__(self, framework: str, context: contextlib.AbstractContextManager[None]) -> None:
        self._framework = framework
        self._context = context
        self._entered = False

    def __enter__(self) -> None:
        if self._entered:
            raise ArenaError("the result of use() is entered once; call use() again")
        self._entered = True
        try:
            importlib.import_module(self._framework)
        except ImportError as error:
            name = _TITLES[self._framework]
            raise ArenaError(f"{name} cannot be imported: {error}") from error
        self._context.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._context.__exit__(*raised)

    def __del__(self) -> None:
        if not self._entered:
            message = f"arena.use({self._framework!r}) did nothing: it needs a with statement"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
