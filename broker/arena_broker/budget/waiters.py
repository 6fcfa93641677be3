"""The queue of requests that wait for room in the budget."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from arena_broker.budget.accounts import Account

_ASK_AGAIN_SECONDS = 0.1


@dataclass(eq=False)
class Waiter:
    account: Account
    size: int
    served: asyncio.Future[bool] = field(default_factory=asyncio.Future)


class Waiters:
    """Serves requests oldest first, passing over any that does not fit yet.

    ``ask_for_room`` is called on behalf of all who wait, repeatedly for as long as any does.
    """

    def __init__(self, ask_for_room: Callable[[list[Waiter]], None]) -> None:
        self._ask_for_room = ask_for_room
        self._queue: list[Waiter] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def nbytes(self) -> int:
        return sum(waiter.size for waiter in self._queue)

    async def wait(self, account: Account, size: int, seconds: float) -> bool:
        """Return whether ``serve`` gave this request its bytes in time."""
        self._queue.append(waiter := Waiter(account, size))
        self._ask_after(0)
        await asyncio.wait([waiter.served], timeout=seconds)
        if not waiter.served.done():
            self._answer(waiter, served=False)
        return waiter.served.result()

    def serve(self, room: int) -> int:
        """Share out ``room`` free bytes, and return how many were taken."""
        taken = 0
        for waiter in self._queue.copy():
            if taken + waiter.size <= room and not waiter.account.closed:
                taken += waiter.size
                self._answer(waiter, served=True)
        return taken

    def _answer(self, waiter: Waiter, *, served: bool) -> None:
        self._queue.remove(waiter)
        waiter.served.set_result(served)

    def _ask_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._ask)

    def _ask(self) -> None:
        for waiter in [each for each in self._queue if each.account.closed]:
            self._answer(waiter, served=False)
        if self._queue:
            self._ask_for_room(self._queue)
            self._ask_after(_ASK_AGAIN_SECONDS)
