"""The client for asyncio. It has the same interface, but calls that can block are awaitable.

Such calls run on the loop's default executor, in the scope that they were written in, even if
``gather`` or ``wait_for`` moves them to another task. Cancelling one stops the wait, not the
work.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NoReturn, TypeVar

from arena_client import arena as blocking
from arena_client import connecting, spawning
from arena_client.buffers import attaching, nesting, waiting
from arena_client.memory import imports, safe_points, scopes, storage
from arena_client.runtime.base import Runtime
from arena_client.runtime.scope_state import ScopeState
from arena_client.transport.deadline import Deadline
from arena_core._native import Sites

__all__ = ["Arena", "AttachedBuffer", "Capture", "Scope", "Storage", "connect", "spawn"]

T = TypeVar("T")


async def connect(*arguments: Any, **options: Any) -> Arena:
    """Open an arena, as ``arena_client.connect`` does."""
    return Arena(await asyncio.to_thread(connecting.connect, *arguments, **options))


async def spawn(*arguments: Any, **options: Any) -> Arena:
    """Start a private broker and open an arena, as ``arena_client.spawn`` does."""
    return Arena(await asyncio.to_thread(spawning.spawn, *arguments, **options))


def _off_loop(runtime: Runtime, work: Callable[[], T]) -> Coroutine[Any, Any, T]:
    """Run work on another thread, as if from the caller's scope and line."""
    scope, site = runtime.scope(), runtime.site()

    def run() -> T:
        runtime.make_current(scope)  # in the copy of the context that to_thread makes
        Sites.lend(site)
        try:
            return work()
        finally:
            Sites.lend(0)

    return asyncio.to_thread(run)


async def _uncancellable(
    work: Awaitable[object], undo: Callable[[], Awaitable[object]] | None = None
) -> None:
    """Await work to its end. If the caller is cancelled meanwhile, call ``undo`` afterwards."""
    running = asyncio.ensure_future(work)
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            await asyncio.shield(running)
            if undo:
                await undo()
        raise


@contextlib.asynccontextmanager
async def _inside(
    runtime: Runtime,
    context: contextlib.AbstractContextManager[None],
    on_cancel: Callable[[], None] = lambda: None,
) -> AsyncIterator[None]:
    """Enter and leave a blocking context on other threads."""

    def leave() -> Awaitable[object]:
        return _off_loop(runtime, partial(context.__exit__, None, None, None))

    entering = asyncio.ensure_future(_off_loop(runtime, context.__enter__))
    try:
        await asyncio.shield(entering)
    except asyncio.CancelledError:
        on_cancel()
        with contextlib.suppress(Exception):
            await asyncio.shield(entering)
            await leave()
        raise
    try:
        yield
    finally:
        await leave()


async def _finish(runtime: Runtime, wait: waiting.Wait[T]) -> T:
    """Do what ``wait.finish()`` does, but on the loop, so that waiting takes no thread."""
    with contextlib.closing(wait):
        while True:
            attempt = asyncio.ensure_future(_off_loop(runtime, wait.attempt))
            await _uncancellable(attempt)
            if (result := attempt.result()) is not None:
                return result
            wait.watch.setblocking(False)
            woken = asyncio.get_running_loop().sock_recv(wait.watch, 1)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(woken, wait.seconds_left)


def _unwrap(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unwrap(each) for key, each in value.items()}
    return value.blocking if isinstance(value, _Wrapper) else value


def _with_its_stream(runtime: Runtime, value: Any) -> Any:
    """Tie a GPU array to its framework's current stream, which another thread would not see."""
    cupy = sys.modules.get("cupy")
    on_gpu = getattr(value, "is_cuda", False) or (cupy and isinstance(value, cupy.ndarray))
    return imports.as_source(value, runtime.device) if on_gpu else value


def _awaitable(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    def method(self: _Wrapper, /, *arguments: Any, **options: Any) -> Coroutine[Any, Any, Any]:
        def prepare(value: Any) -> Any:
            copies_it = name in ("write", "from_array")
            return _with_its_stream(self._runtime, _unwrap(value)) if copies_it else _unwrap(value)

        call, keywords = getattr(self.blocking, name), {k: prepare(v) for k, v in options.items()}
        work = partial(call, *map(prepare, arguments), **keywords)
        return _off_loop(self._runtime, lambda: self._wrap(work()))

    method.__name__ = name
    return method


class _Wrapper:
    """Forwards the attributes that never block to ``blocking``, the ordinary object."""

    def __init__(self, wrapped: Any, runtime: Runtime) -> None:
        self.blocking = wrapped
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        return getattr(self.blocking, name)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<aio {self.blocking!r}>"

    def _wrap(self, value: Any) -> Any:
        return Storage(value, self._runtime) if isinstance(value, storage.Storage) else value


class Stream(_Wrapper):
    synchronize = _awaitable("synchronize")


class Storage(_Wrapper):
    read = _awaitable("read")
    write = _awaitable("write")
    fill = _awaitable("fill")
    copy_from = _awaitable("copy_from")
    free = _awaitable("free")
    pin = _awaitable("pin")
    unpin = _awaitable("unpin")
    persist = _awaitable("persist")

    def view(self, offset: int, length: int | None = None) -> Storage:
        return Storage(self.blocking.view(offset, length), self._runtime)

    def record_stream(self, stream: object) -> None:
        self.blocking.record_stream(_unwrap(stream))


class AttachedBuffer(dict[str, Any]):
    def __init__(self, buffer: attaching.AttachedBuffer, runtime: Runtime) -> None:
        self.blocking, self._runtime = buffer, runtime
        self.name, self.torch, self.load_into = buffer.name, buffer.torch, buffer.load_into
        self._wrap_contents()

    @property
    def version(self) -> int:
        return self.blocking.version

    async def refresh(self, *, newer_than: int | None = None, timeout: float | None = None) -> int:
        try:
            if newer_than is None and timeout is None:
                return await _off_loop(self._runtime, self.blocking.refresh)
            wait = attaching.wait_to_refresh(self.blocking, newer_than, timeout)
            return await _finish(self._runtime, wait)
        finally:
            self._wrap_contents()

    def _wrap_contents(self) -> None:
        def wrap(value: Any) -> Any:
            return Storage(value, self._runtime) if isinstance(value, storage.Storage) else value

        self.clear()
        self.update(nesting.convert(self.blocking, wrap))


class Scope(_Wrapper):
    def __init__(self, state: ScopeState) -> None:
        super().__init__(scopes.Scope(state), state.runtime)
        self._state = state

    def keep(self, *storages: Any) -> Any:
        self.blocking.keep(*map(_unwrap, storages))
        return storages[0] if len(storages) == 1 else storages

    async def __aenter__(self) -> Scope:
        # A scope left open would keep its parent from closing.
        entering = _off_loop(self._runtime, self._state.begin)
        await _uncancellable(entering, undo=partial(self._end, failed=True))
        self._runtime.make_current(self._state)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await self._end(failed=kind is not None)
        finally:
            self._state.overdue = True

    async def close(self) -> None:
        await self._end(failed=False)

    async def _end(self, *, failed: bool) -> None:
        try:
            await _uncancellable(_off_loop(self._runtime, partial(self._state.end, failed=failed)))
        finally:
            if not self._state.open:  # the other thread changed only its own context
                self._runtime.open_scope()


class Capture(_Wrapper):
    release = _awaitable("release")

    async def __aenter__(self) -> Capture:
        entering = _off_loop(self._runtime, self.blocking.__enter__)
        await _uncancellable(entering, undo=partial(self.__aexit__, asyncio.CancelledError))
        return self

    async def __aexit__(self, *failure: Any) -> None:
        await _uncancellable(_off_loop(self._runtime, partial(self.blocking.__exit__, *failure)))


class Arena(_Wrapper):
    alloc = _awaitable("alloc")
    empty = _awaitable("empty")
    zeros = _awaitable("zeros")
    from_array = _awaitable("from_array")
    mark_step_boundary = _awaitable("mark_step_boundary")
    reset = _awaitable("reset")
    reserve = _awaitable("reserve")
    trim = _awaitable("trim")
    pause = _awaitable("pause")
    resume = _awaitable("resume")
    stats = _awaitable("stats")
    publish = _awaitable("publish")
    unpublish = _awaitable("unpublish")
    check = _awaitable("check")
    findings = _awaitable("findings")
    explain = _awaitable("explain")
    close = _awaitable("close")

    def __init__(self, arena: blocking.Arena) -> None:
        super().__init__(arena, blocking.runtime_of(arena))
        self.stream = Stream(arena.stream, self._runtime)

    async def attach(self, *arguments: Any, **options: Any) -> AttachedBuffer:
        runtime = self._runtime
        if wait := attaching.wait_to_attach(runtime, *arguments, **options):
            return AttachedBuffer(await _finish(runtime, wait), runtime)
        attach = partial(self.blocking.attach, *arguments, **options)
        return AttachedBuffer(await _off_loop(runtime, attach), runtime)

    def new_stream(self) -> Stream:
        return Stream(self.blocking.new_stream(), self._runtime)

    def step(self, name: str = "step", *, reclaim: bool = False) -> Scope:
        return Scope(ScopeState(self._runtime, name, step=True, reclaim=reclaim))

    def scope(self, name: str = "", *, reclaim: bool = False) -> Scope:
        return Scope(ScopeState(self._runtime, name, step=False, reclaim=reclaim))

    def capture(self) -> Capture:
        return Capture(self.blocking.capture(), self._runtime)

    def turn(
        self, size: int | str | None = None, timeout: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Cancelling the task while it waits takes the arena out of the queue."""
        runtime, deadline = self._runtime, Deadline(timeout)

        def stop_waiting() -> None:
            deadline.expire()
            runtime.session.claims.ask_again()

        return _inside(runtime, safe_points.turn(runtime, size, timeout, deadline), stop_waiting)

    def paused(
        self, discard: Iterable[Any] = (), timeout: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        return _inside(self._runtime, self.blocking.paused(discard, timeout))

    async def __aenter__(self) -> Arena:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
