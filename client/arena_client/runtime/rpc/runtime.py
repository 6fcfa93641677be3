"""The runtime of an arena whose heap is in the broker."""

from __future__ import annotations

from arena_client.runtime.base import Runtime
from arena_client.runtime.findings_log import FindingsLog
from arena_client.runtime.listener import Listener
from arena_client.runtime.resources import Alarm, Resources
from arena_client.runtime.rpc.engine import RemoteEngine
from arena_client.transport.session import Session
from arena_core._native import COUNTERS
from arena_core.devices.base import Device
from arena_core.policy import Policy

_COUNTERS_THAT_LAST = ("peak_", "allocations", "step", "stale_", "poison_", "skipped_")


class RpcRuntime(Runtime):
    mode = "rpc"
    _final_counters = dict.fromkeys(COUNTERS, 0)  # a closed arena cannot ask the broker

    @classmethod
    def open(cls, session: Session, device: Device, policy: Policy) -> RpcRuntime:
        log, alarm = FindingsLog(), Alarm()
        engine = RemoteEngine(session, device, policy, log.name_holder, alarm.ring)
        return cls(_RpcListener(Resources(session, engine, alarm)), log)

    def counters(self) -> dict[str, int]:
        return self.heap.reports.counters() if self.life.open else self._final_counters.copy()

    def final_check(self) -> None:
        super().final_check()
        counters = self.heap.reports.counters().items()
        lasting = {name: n for name, n in counters if name.startswith(_COUNTERS_THAT_LAST)}
        self._final_counters = dict.fromkeys(COUNTERS, 0) | lasting


class _RpcListener(Listener):
    def _broker_gone(self, message: str) -> None:
        self._life.lose(f"{message}, and this rpc arena with it")
