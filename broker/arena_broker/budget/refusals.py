"""Says why a request was refused, or what it is waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from arena_broker.budget.accounts import Account
from arena_broker.budget.schedule import Request, Schedule
from arena_core.engine import TOP_HOLDERS, format_holders
from arena_core.errors import OutOfMemoryError
from arena_core.sizes import format_size


def over_quota(account: Account, size: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{account.name} holds {format_size(account.leased_bytes)} of its quota of "
        f"{format_size(account.quota)}, and needs {format_size(size)} more",
        requested=size,
        used=account.leased_bytes,
        limit=account.quota,
        over_quota=True,
        holders=[(account.name, account.leased_bytes)],
    )


def over_capacity(
    schedule: Schedule, accounts: Collection[Account], request: Request
) -> OutOfMemoryError:
    held = Counter({each: each.job.charge + each.attached_bytes for each in accounts})
    holders = [(each.name, nbytes) for each, nbytes in held.most_common(TOP_HOLDERS) if nbytes]
    listed, used = format_holders(holders), schedule.capacity - schedule.free
    size = schedule.need(request) if request.is_claim else request.size
    reasons = [
        f"the broker has granted {format_size(used)} of its capacity of "
        f"{format_size(schedule.capacity)}{f' ({listed})' if listed else ''}"
        + (f", and {format_size(size)} more is needed" if size else ""),
        *_other_reasons(schedule, accounts, request),
    ]
    return OutOfMemoryError(
        "; ".join(reasons), requested=size, used=used, limit=schedule.capacity, holders=holders
    )


def _other_reasons(
    schedule: Schedule, accounts: Collection[Account], request: Request
) -> list[str]:
    if request.deadlocked_with is not None:
        others = ", ".join(sorted(a.name for a in accounts if a.job in request.deadlocked_with))
        if not others:
            return ["no running job holds the rest"]
        return [f"{others} cannot go on without more memory either, so the youngest job is refused"]
    reasons, ahead = [], schedule.behind(request)
    for account in accounts:
        if (job := account.job).turn and job is not request.job:
            seconds = schedule.clock() - job.turn_began
            learning = ", and is learning its peak" if job.learning else ""
            reasons.append(f"{account.name} has held the turn for {seconds:.0f} s{learning}")
        elif ahead and ahead.job is job:
            reasons.append(f"{account.name} is ahead in the queue for {format_size(ahead.size)}")
    return sorted(reasons)[:TOP_HOLDERS]
