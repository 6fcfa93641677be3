"""Keeps blocking work off the event loop, and half-done changes from being cancelled."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from arena_broker import logs
from arena_broker.errors import LimitError

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run work on a thread of its own.

    A pool would let clients that wait for memory fill it, and so hold up the frees that they wait
    for. It would also keep its threads after the load had gone.
    """
    done: concurrent.futures.Future[T] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    try:
        threading.Thread(target=run, name="arena-device", daemon=True).start()
    except RuntimeError:
        raise LimitError("the system gives the broker no more threads") from None
    return asyncio.wrap_future(done)


async def in_thread_or_here(work: Callable[[], None]) -> None:
    """For clean-up, which must not fail when no thread is to be had."""
    try:
        await in_thread(work)
    except LimitError:
        work()


class Tasks:
    """Work that must finish whatever becomes of the call that began it."""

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
            if not task.cancelled() and not task.exception() and undo:  # asking marks it as seen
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
