"""The budget by itself, on a device that fails or waits when told to."""

import asyncio
import errno
import threading

import grpc
import pytest

from arena_broker.budget.accounts import Account
from arena_broker.budget.descriptors import Descriptors
from arena_broker.budget.journal import Journal
from arena_broker.budget.ledger import Ledger
from arena_broker.errors import LimitError, UnknownArenaError, to_status
from arena_broker.telemetry.counters import Counters
from arena_core.devices.base import Segment
from arena_core.errors import DeviceError, OutOfMemoryError


class Device:
    granularity = 1

    def __init__(self):
        self.existing = {}
        self.failure = None
        self.proceed = threading.Event()
        self.proceed.set()

    def create(self, segment_id, size, kind, **_):
        self.proceed.wait()
        if self.failure:
            raise self.failure
        self.existing[segment_id] = size
        return Segment(segment_id, size, fd=-1)

    def destroy(self, segment, revoke):
        self.proceed.wait()
        del self.existing[segment.id]


@pytest.fixture
def device():
    return Device()


@pytest.fixture
def ledger(device):
    descriptors = Descriptors(29, lambda: len(device.existing))  # five are for segments
    return Ledger(device, 100, Counters(), zero=True, trim_wait=30, descriptors=descriptors)


def join(ledger, quota=100, **fields):
    ledger.accounts.add(account := Account("job", quota, **fields))
    return account


def ask(ledger, account, least, wanted=0, wait=False):
    return asyncio.ensure_future(ledger.grant(account, least, wanted, "fd", wait=wait))


async def test_bytes_count_while_a_segment_is_being_made_or_destroyed(ledger, device):
    one, two = join(ledger, quota=70), join(ledger)
    device.proceed.clear()
    making = ask(ledger, one, 60)
    for account, words in ((one, "quota"), (two, "capacity")):
        with pytest.raises(OutOfMemoryError, match=words):
            await ask(ledger, account, 60)
    device.proceed.set()
    grant = await making
    device.proceed.clear()
    destroying = asyncio.ensure_future(ledger.release(one, [grant.id]))
    with pytest.raises(OutOfMemoryError):
        await ask(ledger, two, 60)
    device.proceed.set()
    await destroying
    await ask(ledger, two, 100)


async def test_a_close_during_a_grant_destroys_the_segment(ledger, device):
    account = join(ledger)
    device.proceed.clear()
    making = ask(ledger, account, 60)
    await asyncio.sleep(0)
    await ledger.close(account)
    device.proceed.set()
    with pytest.raises(UnknownArenaError):
        await making
    assert (ledger.used, device.existing) == (0, {})


async def test_a_failed_device_or_a_full_disk_costs_no_bytes(ledger, device, tmp_path):
    account = join(ledger, journal=Journal(tmp_path, "key"))
    device.failure = DeviceError("broken")
    with pytest.raises(DeviceError):
        await ask(ledger, account, 60)
    device.failure = None
    (tmp_path / "key.new").mkdir()  # so the record cannot be written
    with pytest.raises(IsADirectoryError):
        await ask(ledger, account, 60)
    assert (ledger.used, account.leased_bytes, account.in_flight, device.existing) == (0, 0, 0, {})
    status = to_status(OSError(errno.ENOSPC, "No space left on device"))
    assert status.code == grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_a_wiped_directory_stops_no_grant(ledger, tmp_path):
    account = join(ledger, journal=Journal(tmp_path / "gone", "key"))
    assert (await ask(ledger, account, 60)).size == 60


async def test_many_waiters_ask_a_holder_once_and_spare_bytes_are_theirs_first(ledger):
    asked = asyncio.Queue()
    hog = join(ledger, ask_to_trim=asked.put_nowait)
    grant = await ask(ledger, hog, 90)
    waiting = [ask(ledger, join(ledger), 20, wait=True) for _ in range(3)]
    assert await asked.get() == 50
    assert asked.empty()
    assert (await ask(ledger, join(ledger), 1, wanted=10)).size == 1
    await ledger.release(hog, [grant.id])
    assert [each.size for each in await asyncio.gather(*waiting)] == [20] * 3


async def test_segments_leave_descriptors_for_connections(ledger):
    for _ in range(5):
        await ask(ledger, join(ledger), 1)
    with pytest.raises(LimitError, match="ulimit"):
        await ask(ledger, join(ledger), 1)


async def test_the_least_is_granted_when_the_device_cannot_hold_what_is_wanted(ledger, device):
    def create(segment_id, size, kind, **_):
        if size > 30:
            raise OutOfMemoryError("the GPU has no memory left")
        return Segment(segment_id, size, fd=-1)

    device.create, account = create, join(ledger)
    grant = await ledger.grant(account, 20, 80, "fd", wait=False)
    assert grant.size == ledger.used == account.leased_bytes == 20
