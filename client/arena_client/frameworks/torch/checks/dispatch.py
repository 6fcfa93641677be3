"""Puts a Python function in front of PyTorch's operators, without changing what they compute.

A TorchDispatchMode would be simpler, but PyTorch can tell that one is active: ``svdvals``,
``matmul``, and the gradients of ``prod`` and ``cumprod`` then take other paths and give other bits.
So each operator gets a kernel at a spare dispatch key instead. That key is below autograd,
functorch, modes and tensor subclasses, so the kernels see plain tensors and basic operators. Views
and composite operators have no kernel there and cost nothing.

The key is part of a thread's state, which the autograd engine copies to its own threads.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from arena_client.frameworks.torch.checks.operators import Operator, is_watched
from arena_core.errors import ArenaError

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

_KEY_NAME = "Fake"  # PyTorch reserves it for fake tensors in C++, and registers nothing there
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_OWN = _C.DispatchKeySet(_KEY)
_BELOW = _C._dispatch_keyset_full_after(_KEY)
_OWN_AND_ABOVE = _C._dispatch_keyset_full() - _BELOW
_DENSE = (_C.DispatchKey.CPU, _C.DispatchKey.CUDA, _C.DispatchKey.Undefined)
_NUMBERS = frozenset((bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat))

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Observer(Protocol):
    active: bool

    def before(
        self, operator: Operator, args: Arguments, kwargs: Keywords
    ) -> Callable[[Any], None] | None:
        """See an operator on dense tensors. A function that is returned gets the result."""

    def accumulating(self, args: Arguments) -> None:
        """See ``x += y`` or ``x -= y``, where one of the two is not dense."""

    def listing(self, tensor: torch.Tensor) -> None:
        """See ``tolist``, which reads a tensor without an operator."""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the checks' own operators from autograd, autocast, tracers and the program's modes."""
    with _C._ExcludeDispatchKeyGuard(_OWN_AND_ABOVE), _C.DisableTorchFunction():
        yield


def observe_this_thread(on: bool) -> bool:
    """Switch the key on or off for the calling thread, and return whether it was on."""
    was_on: bool = _C._dispatch_tls_is_dispatch_key_included(_KEY)
    _C._dispatch_tls_set_dispatch_key_included(_KEY, on)
    return was_on


def install(observer: Observer) -> object:
    """Register the kernels, and return an object that must be kept for as long as they are used.

    Raises:
        ArenaError: The dispatch key is taken.
    """
    if _C._dispatch_has_backend_fallback(_KEY):
        raise ArenaError(f"something else uses PyTorch's {_KEY_NAME} dispatch key")
    # Unlike torch.library.Library, these are not torn down at exit under threads that still run.
    others, aten = (_C._dispatch_library("IMPL", space, "") for space in ("_", "aten"))
    others.fallback_fallthrough(_KEY_NAME)
    for name in filter(is_watched, _C._dispatch_get_all_op_names()):
        aten.impl(name, _KEY, _kernel(Operator(name), observer), True)

    # Higher-order operators are dispatched in Python, which has its own list of keys to skip.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for higher_order in torch._ops._higher_order_ops.values():
        higher_order.fallthrough(_KEY)
    _patch_tensor(observer)
    _patch_threads(observer)
    return others, aten


def _uncompiled(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls, without importing Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@functools.cache
def _route(raw_keys: int) -> tuple[Any, bool]:
    """Return the keys that are left to dispatch to, and whether they are for dense tensors."""
    below = _C.DispatchKeySet.from_raw_repr(raw_keys) & _BELOW
    return below, below.remove(_C.DispatchKey.BackendSelect).highestPriorityTypeId() in _DENSE


def _kernel(operator: Operator, observer: Observer) -> Callable[..., Any]:
    @_uncompiled
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        below, dense = _route(keys.raw_repr())
        with _C._ExcludeDispatchKeyGuard(_OWN):
            seen = (dense or operator.allocates) and observer.active  # to_empty() starts from meta
            after = observer.before(operator, args, kwargs) if seen else None
            if not dense and operator.name in ("add_", "sub_") and observer.active:
                observer.accumulating(args)
            for position in operator.operands:
                if type(args[position]) in _NUMBERS:
                    result = _call_with_numbers(operator, below, args, kwargs)
                    break
            else:
                result = operator.redispatch(below, *args, **kwargs)
            if after:
                after(result)
        return result

    return kernel


def _call_with_numbers(operator: Operator, below: Any, args: Arguments, kwargs: Keywords) -> Any:
    """The 2 in ``x * 2`` is a tensor in C++ and a number here. Only a full call restores it."""
    with _C.DisableTorchFunction():
        if operator.takes_numbers:
            return operator.overload(*args, **kwargs)
        converted = list(args)
        for position in operator.operands:
            if type(number := args[position]) in _NUMBERS:
                dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
                converted[position] = torch.tensor(number, dtype=dtype, device="cpu")
    return operator.redispatch(below, *converted, **kwargs)


def _patch_tensor(observer: Observer) -> None:
    base = _C.TensorBase

    @_uncompiled
    @functools.wraps(base.tolist)
    def tolist(self: torch.Tensor) -> Any:
        if observer.active:
            observer.listing(self)
        return base.tolist(self)

    # A tensor that has passed through a kernel is a plain Tensor, and cannot become a subclass.
    @_uncompiled
    def new(*args: Any, **kwargs: Any) -> Any:  # Dynamo insists on this signature
        if args[0] is torch.Tensor:
            return base.__new__(*args, **kwargs)
        with _C._ExcludeDispatchKeyGuard(_OWN):
            return base.__new__(*args, **kwargs)

    torch.Tensor.tolist = tolist
    torch.Tensor.__new__ = staticmethod(new)


def _patch_threads(observer: Observer) -> None:
    thread: Any = threading.Thread
    bootstrap = thread._bootstrap_inner

    def bootstrap_observed(self: threading.Thread) -> None:
        if observer.active:
            observe_this_thread(True)
        bootstrap(self)

    thread._bootstrap_inner = bootstrap_observed
