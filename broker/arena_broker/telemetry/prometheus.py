"""The broker's status in Prometheus's format. No label holds anything that a client chose."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from arena_proto import arena_pb2 as pb

_PREFIX = "arena_broker"

# A metric's name, the field of the status that holds it, and its help.
_GAUGES = [
    ("capacity_bytes", "capacity", "The budget."),
    ("reserved_bytes", "reserved_bytes", "Bytes granted to arenas and named buffers."),
    ("live_bytes", "live_bytes", "Bytes in the arenas' live blocks."),
    ("published_bytes", "published_bytes", "Bytes in named buffers, old versions included."),
    ("fragmentation_ratio", "fragmentation", "Free bytes outside their arena's largest block."),
    ("buffers", "buffers", "Named buffers."),
    ("max_clients", "max_clients", "The limit on clients."),
]
_TOTALS = {
    "arenas_opened": "Arenas opened or resumed.",
    "steps": "Steps and resets.",
    "allocations": "Blocks allocated.",
    "poison_fills": "Poison fills made.",
    "skipped_fills": "Poison fills skipped during a graph capture.",
    "stale_frees": "Frees of blocks that were already dead.",
    "trim_requests": "Times that a client was asked for its idle segments.",
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], pb.GetStatusResponse]) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from _gauges(status)
        yield from _counters(status)
        yield from _calls(status)


def _gauges(status: pb.GetStatusResponse) -> Iterator[Metric]:
    about = {
        "version": status.version,
        "device": status.device.name,
        "uuid": status.device.uuid,
        "model": status.device.model,
        "handles": "ipc" if status.handles == pb.HANDLE_KIND_IPC else "fd",
    }
    yield InfoMetricFamily(_PREFIX, "The broker and its device.", about)
    serving = status.state == "serving"
    yield GaugeMetricFamily(f"{_PREFIX}_serving", "0 if draining or failed.", serving)
    for name, field, help_text in _GAUGES:
        yield GaugeMetricFamily(f"{_PREFIX}_{name}", help_text, getattr(status, field))
    states = Counter(client.state for client in status.clients)
    clients = GaugeMetricFamily(f"{_PREFIX}_clients", "Arenas, by state.", labels=["state"])
    for state in ("open", "closed", "absent"):
        clients.add_metric([state], states[state])
    yield clients


def _counters(status: pb.GetStatusResponse) -> Iterator[Metric]:
    for name, help_text in _TOTALS.items():
        yield CounterMetricFamily(f"{_PREFIX}_{name}", help_text, getattr(status.totals, name))
    refusals = CounterMetricFamily(f"{_PREFIX}_refusals", "Requests refused.", labels=["reason"])
    for reason, count in sorted(status.refusals_by_reason.items()):
        refusals.add_metric([reason], count)
    yield refusals


def _calls(status: pb.GetStatusResponse) -> Iterator[Metric]:
    bounds = [*map(floatToGoString, status.latency_bounds), "+Inf"]
    errors = CounterMetricFamily(f"{_PREFIX}_rpc_errors", "Calls that failed.", labels=["method"])
    latency = HistogramMetricFamily(
        f"{_PREFIX}_rpc_duration_seconds", "Time in a call's handler.", labels=["method"]
    )
    for each in status.methods:
        errors.add_metric([each.method], each.errors)
        buckets = list(zip(bounds, accumulate(each.counts), strict=True))
        latency.add_metric([each.method], buckets, each.seconds)
    yield errors
    yield latency
