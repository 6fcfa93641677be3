"""An engine whose segments come straight from the device."""

import contextlib
import itertools

from arena_core.devices import open_device
from arena_core.devices.base import Segment
from arena_core.engine import Engine
from arena_core.errors import OutOfMemoryError
from arena_core.growth import Scarcity
from arena_core.policy import POISON_WORDS, Policy
from arena_core.sizes import KIB, MIB

PLAIN = Policy()
POISONED = Policy(POISON_WORDS["nan"])
DEBUG = Policy(POISON_WORDS["nan"], debug=True, quarantine_bytes=256 * KIB)


class LocalSource:
    def __init__(self, device, limit, kind):
        self.limit = limit
        self.merges = kind == "fd"
        self.scarcity = Scarcity()
        self.segments = {}
        self.leases = 0
        self._device = device
        self._kind = kind
        self._ids = itertools.count(1)

    @property
    def held(self):
        return sum(each.size for each in self.segments.values())

    @contextlib.contextmanager
    def lease(self, least, wanted, *, private, wait):
        room, number = self.limit - self.held, next(self._ids)
        if least > room:
            raise OutOfMemoryError("no room", used=self.held, limit=self.limit, over_quota=True)
        size = wanted if wanted <= room else least
        self.segments[number] = segment = (
            Segment(number, size) if private else self._create(number, size)
        )
        self.leases += 1
        try:
            yield segment
        except BaseException:
            self.give_back([number])
            raise

    def _create(self, number, size):
        # A broker is another process, so its calls cannot break a capture in this one.
        on_host = self._device.ordinal is None
        with contextlib.nullcontext() if on_host else self._device.context.bound():
            return self._device.create(number, size, self._kind, zero=False, draft=False)

    def give_back(self, segment_ids):
        for segment in map(self.segments.pop, segment_ids):
            if not segment.private:
                self._device.destroy(segment, revoke=False)


class LocalEngine(Engine):
    def __init__(self, device="host", policy=PLAIN, limit=256 * MIB, kind="fd"):
        opened = open_device(device)
        self.source = LocalSource(opened, limit, kind)
        super().__init__(opened, self.source, policy)

    def take(self, size, *, stream=None, scope=0, flags=0, private=False):
        """Return a new block's id and address."""
        return self.alloc(size, stream or self.stream.handle, scope, 0, flags, private=private)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self.finish()
        self.source.give_back(list(self.source.segments))
