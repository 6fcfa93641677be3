"""Keeps Ctrl-C, and any other signal whose handler may raise, out of the middle of a change.

Python runs handlers at the start of any function and after any call, so no ``try`` can cover every
point: an ``__exit__`` written in Python can be interrupted before its first line. Instead, each way
into an arena is marked ``uninterrupted``. That wrapper is native, and a signal that arrives inside
it is handled when the call has returned. Code that waits for others calls ``interruptible``.

No signal waits for more than a second. Its handler then runs wherever the call is, which is nearly
always in a wait that has gone wrong. So code must still clean up after an exception from a call
that can block. An exception from a profiler's or a debugger's function waits as a signal does, but
one that another thread sets with ``PyThreadState_SetAsyncExc`` does not.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar, cast

from arena_core import _native

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_SPECIAL_METHODS = ("__enter__", "__exit__", "__del__", "__array__", "__dlpack__")

interruptible = _native.interruptible


class _Uninterrupted(_native.Uninterrupted):
    __qualname__: str

    def __reduce__(self) -> str:
        return self.__qualname__  # by name, as a function is


def uninterrupted(function: Function) -> Function:
    """Make a function or a method run to its end before any signal handler does."""
    return cast(Function, functools.update_wrapper(cast(Any, _Uninterrupted()), function))


def uninterrupted_methods(*, but: Collection[str] = ()) -> Callable[[Class], Class]:
    """Apply ``uninterrupted`` to a class's public methods, ``__enter__`` and ``__exit__``."""

    def decorate(kind: Class) -> Class:
        for name, member in list(vars(kind).items()):
            public = not name.startswith("_") or name in _SPECIAL_METHODS
            if public and name not in but and inspect.isfunction(member):
                setattr(kind, name, uninterrupted(member))
        return kind

    return decorate


@uninterrupted_methods()
class UninterruptedContext(contextlib.ContextDecorator, Generic[T]):
    """Enters and leaves the context that ``make`` returns. Its block is not covered."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make = make
        self._context = make()

    def __enter__(self) -> T:
        return self._context.__enter__()

    def __exit__(self, *raised: Any) -> bool | None:
        return self._context.__exit__(*raised)

    def _recreate_cm(self) -> UninterruptedContext[T]:
        """Give each call of a function that this decorates a context of its own."""
        return UninterruptedContext(self._make)
