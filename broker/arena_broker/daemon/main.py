"""Starts the broker, serves, and stops it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import select
import signal
import sys
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from arena_broker import logs
from arena_broker.budget import journal
from arena_broker.budget.descriptors import Descriptors
from arena_broker.budget.ledger import Ledger
from arena_broker.budget.quotas import choose_capacity
from arena_broker.buffers.numbering import Numbering
from arena_broker.buffers.store import Buffers
from arena_broker.clients.link import Links
from arena_broker.clients.registry import Registry
from arena_broker.config import VERSION, Config, parse
from arena_broker.daemon.device import choose_device, choose_handles, watch_device
from arena_broker.daemon.sockets import Sockets
from arena_broker.errors import StartupError
from arena_broker.messages import SERVICE
from arena_broker.service.interceptor import Interceptor
from arena_broker.service.servicer import Service
from arena_broker.tasks import Sleep
from arena_broker.telemetry.counters import Counters
from arena_core.devices.base import Device
from arena_core.errors import ArenaError, DeviceError
from arena_core.findings import printable
from arena_core.sizes import format_size
from arena_proto import addresses, limits
from arena_proto.arena_pb2_grpc import add_ArenaServiceServicer_to_server

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SPARE_LINKS = 64  # connections beyond --max-clients, so that a refusal can be explained
_WATCH_SECONDS = 0.5
# A call takes the interpreter's lock many times. While another client's call runs on a thread,
# it waits this long each time.
_SWITCH_SECONDS = 0.0005
_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    # This value means never. By default, gRPC drops a stopped client that leaves a ping unanswered.
    ("grpc.keepalive_time_ms", 2**31 - 1),
]


def main(arguments: Sequence[str], epilog: str = "", sleep: Sleep = asyncio.sleep) -> int:
    config = parse(arguments, os.environ, epilog)
    logs.configure(config.log_format)
    sys.setswitchinterval(_SWITCH_SECONDS)
    for number in _STOP_SIGNALS:  # a container's first process has no default action for them
        signal.signal(number, lambda *_: sys.exit(0))

    async def serve() -> None:
        await Daemon(config, device, handles, sockets).run(sleep)

    try:
        device = choose_device(config.device)
        path = config.socket or addresses.socket_path(addresses.socket_in(config.dir, device.uuid))
        sockets = Sockets(path, config.group)
        try:
            handles = choose_handles(config, device)
            asyncio.run(serve())
        finally:
            sockets.remove_sockets()
    except (StartupError, ArenaError, OSError, ValueError) as error:
        _tell_caller(config.ready_fd, str(error))  # its log may be on a disk that is full
        if config.log_format == "json":
            logs.error("cannot_start", str(error))
        else:
            logging.shutdown()
            print(printable(f"arena-broker: {error}"), file=sys.stderr)
        return 1
    return 0


def _tell_caller(ready_fd: int | None, text: str) -> None:
    if ready_fd is not None:
        with contextlib.suppress(OSError), open(ready_fd, "wb") as pipe:
            pipe.write(text.encode(errors="backslashreplace")[: select.PIPE_BUF])


class Daemon:
    def __init__(self, config: Config, device: Device, handles: list[str], sockets: Sockets):
        self._config, self._device, self._sockets = config, device, sockets
        survivors = list(journal.survivors(sockets.journals))
        inherited = dict(entry for _, each in survivors for entry in (*each.leased, *each.attached))
        counters, most_links = Counters(), config.max_clients + _SPARE_LINKS
        descriptors = Descriptors.of_this_process()
        ledger = Ledger(
            device,
            choose_capacity(config, device, sum(inherited.values())),
            counters,
            zero=config.zero,
            trim_wait=config.trim_wait,
            descriptors=descriptors,
            turn_seconds=config.turn_seconds,
        )
        self._server = grpc.aio.server(
            interceptors=[Interceptor(counters, self._fail_if_sticky)],
            options=_GRPC_OPTIONS,
        )
        sockets.bind_grpc(self._server)  # first, so that a client greeted on the link can call
        links = Links(sockets.bind_link(), most_links, descriptors)
        self._registry = Registry(config, ledger, links, sockets.journals, handles)
        self._registry.add_survivors(survivors)
        numbering = Numbering(None if config.private else sockets.versions)
        buffers = Buffers(ledger, self._registry.max_quota, numbering)
        self._service = Service(self._registry, buffers)
        self._health = health.aio.HealthServicer()
        self._stop = asyncio.Event()
        self._unreachable = False

    async def run(self, sleep: Sleep) -> None:
        self._watch_for_stop()
        await self._add_services()
        if self._config.metrics:
            await self._offer_metrics(*self._config.metrics)
        await self._server.start()
        self._announce()
        self._registry.tasks.start(self._registry.sweep_for_ever())
        self._registry.tasks.start(self._watch_sockets())
        if self._device.needs_context:
            self._registry.tasks.start(watch_device(self._device, self._fail_if_sticky, sleep))

        await self._stop.wait()
        await self._drain()
        intact, replaced = self._sockets.intact, self._sockets.replaced
        self._sockets.remove_sockets()
        if intact:  # a gRPC server that stops deletes whichever socket is at its path
            await self._server.stop(grace=1.0)
        if self._config.private and not replaced:
            self._sockets.remove_all()
        logs.info("stopped", "stopped", clients=len(self._registry.clients))
        # The process exits without cleaning up. Clients that outlive it keep their segments and
        # their journals, exactly as after a crash, and the kernel frees the rest.
        logging.shutdown()
        os._exit(int(self._unreachable))

    async def _watch_sockets(self) -> None:
        """If the sockets are deleted, stop once that harms no client, or a successor appears."""
        sockets = self._sockets
        while sockets.intact:
            await asyncio.sleep(_WATCH_SECONDS)
        if self._registry.draining:
            return
        self._unreachable = True
        logs.error(
            "socket_gone",
            f"{sockets.path} or its link has been deleted or replaced, so no client can join; this "
            "broker stops when its clients have left, or when another takes its place",
        )
        while self._registry.clients and not sockets.replaced:
            await asyncio.sleep(_WATCH_SECONDS)
        if not self._registry.draining:
            self._stop.set()

    def _watch_for_stop(self) -> None:
        def caller_gone() -> None:
            loop.remove_reader(0)
            self._stop.set()

        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._stop.set)
        if self._config.private:
            loop.add_reader(0, caller_gone)

    async def _add_services(self) -> None:
        add_ArenaServiceServicer_to_server(self._service, self._server)  # type: ignore[no-untyped-call]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def _offer_metrics(self, host: str, port: int) -> None:
        # Imported here, so that a broker without metrics starts sooner.
        from arena_broker.telemetry.http import HttpServer
        from arena_broker.telemetry.prometheus import Metrics

        self._http = HttpServer(Metrics(self._service.status).render, lambda: self._registry.state)
        address = self._service.metrics_address = await self._http.listen(host, port)
        logs.info("metrics", f"metrics are at http://{address}/metrics", address=address)

    def _announce(self) -> None:
        device, capacity = self._device, self._registry.ledger.capacity
        socket, handles = self._sockets.path, self._registry.handles[0]
        if self._config.poison or self._config.debug:
            message = "poison is on: every reclaim costs a fill, so use it for debugging"
            logs.warning("poison", message)
        logs.info(
            "serving",
            f"serving {device.name} ({device.model}) on {socket}: "
            f"capacity {format_size(capacity)}, {handles} handles",
            version=VERSION,
            device=device.name,
            uuid=device.uuid,
            socket=socket,
            capacity=capacity,
            handles=handles,
        )
        _tell_caller(self._config.ready_fd, "\n")

    def _fail_if_sticky(self, error: Exception) -> None:
        if isinstance(error, DeviceError) and error.sticky and not self._registry.failure:
            self._registry.failure = str(error)
            self._registry.tasks.start(self._health.enter_graceful_shutdown())
            logs.error("failed", f"the device has failed, so restart the broker: {error}")

    async def _drain(self) -> None:
        """Give clients a while to finish. A second signal ends the wait."""
        self._stop.clear()
        self._registry.draining = True
        await self._health.enter_graceful_shutdown()
        clients, loop = self._registry.clients, asyncio.get_running_loop()
        # Leased arenas move to a successor, which counts them, only once this broker has gone.
        seconds = 0 if self._config.private or self._sockets.replaced else self._config.drain
        message = f"stopping: waiting up to {seconds:g} s for {len(clients)} client(s)"
        logs.info("draining", message, clients=len(clients))
        deadline = loop.time() + seconds
        while clients and loop.time() < deadline and not self._stop.is_set():
            await asyncio.sleep(0.05)
