"""Keeps blocking work off the event loop, and half-done changes from being cancelled."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from arena_broker import logs
from arena_broker.errors import LimitError

T = TypeVar("T")
Clock = Callable[[], float]  # monotonic seconds
Sleep = Callable[[float], Awaitable[None]]


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run work on a thread of its own.

    Clients that wait for memory could fill a shared pool, and so hold up the frees that they wait
    for. A shared pool would also keep its threads after the load had gone.
    """
    thread = ThreadPoolExecutor(1, "arena-device")
    try:
        return asyncio.wrap_future(thread.submit(work))
    except RuntimeError:
        raise LimitError("the system gives the broker no more threads") from None
    finally:
        thread.shutdown(wait=False)


async def in_thread_or_here(work: Callable[[], None]) -> None:
    """Run clean-up on a thread, or on the event loop if no thread can be started."""
    try:
        await in_thread(work)
    except LimitError:
        work()


class Tasks:
    """Runs work that must finish even if the call that began it is cancelled."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        self._keep(work).add_done_callback(_log_failure)

    async def finish(
        self,
        work: Coroutine[Any, Any, T],
        undo: Callable[[T], Coroutine[Any, Any, object]] | None = None,
    ) -> T:
        """Await work. If the caller is cancelled, it runs on, and its result goes to ``undo``."""
        task = self._keep(work)

        async def abandon() -> None:
            await asyncio.wait([task])
            # Calling exception() also stops asyncio from logging it as never retrieved.
            if not task.cancelled() and not task.exception() and undo:
                await undo(task.result())

        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.start(abandon())
            raise

    def _keep(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and task.exception():
        logs.error("bug", "background work failed", task.exception())
