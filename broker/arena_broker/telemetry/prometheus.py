"""The broker's status in Prometheus's format. No label holds anything that a client chose."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, core, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from arena_proto import arena_pb2 as pb

_PREFIX = "arena_broker"
_Gauge, _Counter = core.GaugeMetricFamily, core.CounterMetricFamily

# A metric's name, the field of the status that holds it, and its help.
_GAUGES = [
    ("capacity_bytes", "capacity", "The budget."),
    ("reserved_bytes", "reserved_bytes", "Bytes granted to arenas and named buffers."),
    ("live_bytes", "live_bytes", "Bytes in the arenas' live blocks."),
    ("published_bytes", "published_bytes", "Bytes in named buffers, old versions included."),
    ("fragmentation_ratio", "fragmentation", "Free bytes outside their arena's largest block."),
    ("claimed_bytes", "claimed_bytes", "Bytes set aside for turns and resumes, and not yet used."),
    ("spilled_bytes", "spilled_bytes", "Bytes in paused arenas' copies."),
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
    "turns": "Turns granted.",
    "waited_seconds": "Time that finished waits for a turn or a resume took.",
    "deadlocks": "Requests refused because the holders were waiting for each other.",
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], pb.GetStatusResponse]) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[core.Metric]:
        status = self._status()
        about = {
            "version": status.version,
            "device": status.device.name,
            "uuid": status.device.uuid,
            "model": status.device.model,
            "handles": "ipc" if status.handles == pb.HANDLE_KIND_IPC else "fd",
        }
        yield core.InfoMetricFamily(_PREFIX, "The broker and its device.", about)
        yield _Gauge(f"{_PREFIX}_serving", "0 if draining or failed.", status.state == "serving")
        for name, field, help_text in _GAUGES:
            yield _Gauge(f"{_PREFIX}_{name}", help_text, getattr(status, field))
        for name, help_text in _TOTALS.items():
            yield _Counter(f"{_PREFIX}_{name}", help_text, getattr(status.totals, name))

        clients = _Gauge(f"{_PREFIX}_clients", "Arenas, by state.", labels=["state"])
        for state in ("open", "closed", "absent"):
            clients.add_metric([state], sum(each.state == state for each in status.clients))
        refusals = _Counter(f"{_PREFIX}_refusals", "Requests refused.", labels=["reason"])
        for reason, count in sorted(status.refusals_by_reason.items()):
            refusals.add_metric([reason], count)
        errors = _Counter(f"{_PREFIX}_rpc_errors", "Calls that failed.", labels=["method"])
        latency = core.HistogramMetricFamily(
            f"{_PREFIX}_rpc_duration_seconds", "Time in a call's handler.", labels=["method"]
        )
        bounds = [*map(floatToGoString, status.latency_bounds), "+Inf"]
        for each in status.methods:
            errors.add_metric([each.method], each.errors)
            buckets = list(zip(bounds, accumulate(each.counts), strict=True))
            latency.add_metric([each.method], buckets, each.seconds)
        yield from (clients, refusals, errors, latency)
        yield from _turns(status)


def _turns(status: pb.GetStatusResponse) -> Iterator[core.Metric]:
    """A job has series of its own only while it holds a turn, waits, or is paused."""
    jobs = _Gauge(f"{_PREFIX}_turn_clients", "Arenas, by their turn's state.", labels=["state"])
    for state in ("holding", "learning", "waiting"):
        jobs.add_metric([state], sum(each.turn == state for each in status.clients))
    seconds = _Gauge(
        f"{_PREFIX}_client_turn_seconds",
        "How long an arena has held its turn, or waited.",
        labels=["id", "pid", "state"],
    )
    spilled = _Gauge(
        f"{_PREFIX}_client_spilled_bytes", "Bytes in a paused arena's copy.", labels=["id", "pid"]
    )
    for each in status.clients:
        who = [str(each.id), str(each.pid)]
        if each.turn:
            seconds.add_metric([*who, each.turn], each.turn_seconds)
        if each.spilled_bytes:
            spilled.add_metric(who, each.spilled_bytes)
    yield from (jobs, seconds, spilled)
