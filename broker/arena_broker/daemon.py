"""Starts the broker, serves, and stops it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from arena_broker import config as configuration
from arena_broker import holdings, logs, startup
from arena_broker.buffers import Buffers
from arena_broker.config import VERSION, Config
from arena_broker.endpoint import Endpoint
from arena_broker.errors import LimitError, StartupError
from arena_broker.ledger import Ledger
from arena_broker.link import Links
from arena_broker.meters import Meters
from arena_broker.monitor import Monitor
from arena_broker.overview import Overview
from arena_broker.registry import Registry
from arena_broker.service import SERVICE, method_handlers
from arena_broker.service.arenas import ArenaCalls
from arena_broker.service.blocks import BlockCalls
from arena_broker.service.buffers import BufferCalls
from arena_broker.service.data import DataCalls
from arena_broker.tasks import in_thread
from arena_broker.terms import Terms, choose_capacity
from arena_core.devices.base import Device
from arena_core.errors import ArenaError, DeviceError
from arena_core.sizes import format_size
from arena_proto import addresses, limits

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DEVICE_CHECK_SECONDS = 1.0
_SPARE_LINKS = 64  # connections beyond --max-clients, so that a refusal can be explained
_DESCRIPTORS_PER_CLIENT = 6  # two sockets, its process, its notices, its page and an event


def main(arguments: Sequence[str], epilog: str = "") -> int:
    config = configuration.parse(arguments, os.environ, epilog)
    logs.configure(config.log_format)
    for number in _STOP_SIGNALS:  # a container's first process has no default action for them
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        device = startup.choose_device(config.device)
        path = config.socket or addresses.socket_path(addresses.socket_in(config.dir, device.uuid))
        endpoint = Endpoint(path, config.group)
        try:
            handles = startup.choose_handles(config, device)
            asyncio.run(_serve(config, device, endpoint, handles))
        finally:
            endpoint.remove_sockets()
    except (StartupError, ArenaError, OSError, ValueError) as error:
        if config.log_format == "json":
            logs.error("cannot_start", str(error))
        else:
            logging.shutdown()
            print(f"arena-broker: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(config: Config, device: Device, endpoint: Endpoint, handles: list[str]) -> None:
    survivors = list(holdings.survivors(endpoint.holdings))
    inherited = dict(entry for _, each in survivors for entry in (*each.leased, *each.attached))
    terms = Terms(config, device, choose_capacity(config, device, sum(inherited.values())))
    meters, most_links = Meters(), config.max_clients + _SPARE_LINKS
    ledger = Ledger(
        device,
        terms.capacity,
        meters,
        zero=config.zero,
        trim_wait=config.trim_wait,
        descriptors=_descriptors_for_segments(most_links),
    )
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", limits.MESSAGE_BYTES)])
    # gRPC is bound first, so that a client which has been greeted can always call.
    with endpoint.binding(endpoint.path):
        try:
            server.add_insecure_port(addresses.grpc_target(endpoint.path))
        except RuntimeError as error:
            raise StartupError(f"cannot listen on {endpoint.path}") from error
    links = Links(endpoint.bind_link(), most_links)
    registry = Registry(terms, ledger, links, meters, endpoint.holdings, handles)
    registry.add_survivors(survivors)
    await Daemon(server, registry, endpoint).run()


def _descriptors_for_segments(most_links: int) -> int:
    """Take all the descriptors that the system allows, and set some aside for connections."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most - min(most_links * _DESCRIPTORS_PER_CLIENT, most // 2)


class Daemon:
    def __init__(self, server: grpc.aio.Server, registry: Registry, endpoint: Endpoint) -> None:
        self._server = server
        self._registry = registry
        self._endpoint = endpoint
        self._terms = registry.terms
        self._config = registry.terms.config
        self._buffers = Buffers(registry.ledger, registry.terms)
        self._overview = Overview(registry, self._buffers)
        self._health = health.aio.HealthServicer()
        self._stop = asyncio.Event()

    async def run(self) -> None:
        self._watch_for_stop()
        await self._add_services()
        if self._config.metrics:
            await self._offer_metrics(*self._config.metrics)
        await self._server.start()
        self._announce()
        self._registry.tasks.start(self._registry.sweep())
        self._registry.tasks.start(self._registry.collect_closed_engines())
        if self._terms.device.ordinal is not None:
            self._registry.tasks.start(self._watch_device())

        await self._stop.wait()
        await self._drain()
        self._endpoint.remove_sockets()
        await self._server.stop(grace=1.0)
        if self._config.private:
            self._endpoint.remove_all()
        logs.info("stopped", "stopped", clients=len(self._registry.clients))
        # Nothing is unwound. Survivors keep their segments and their holdings files, exactly as
        # after a crash, and the kernel frees the rest.
        logging.shutdown()
        os._exit(0)

    def _watch_for_stop(self) -> None:
        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._stop.set)
        if self._config.private:
            loop.add_reader(0, self._caller_gone)

    def _caller_gone(self) -> None:
        asyncio.get_running_loop().remove_reader(0)
        self._stop.set()

    async def _add_services(self) -> None:
        registry = self._registry
        groups = [
            self._overview,
            ArenaCalls(registry),
            BlockCalls(registry),
            DataCalls(registry),
            BufferCalls(registry, self._buffers),
        ]
        handlers = method_handlers(groups, registry.meters, self._fail_if_sticky)
        generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        self._server.add_generic_rpc_handlers([generic])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def _offer_metrics(self, host: str, port: int) -> None:
        from arena_broker.metrics import Metrics  # a broker without them starts sooner

        self._monitor = Monitor(Metrics(self._overview.status).render, lambda: self._registry.state)
        address = self._overview.metrics_address = await self._monitor.listen(host, port)
        logs.info("metrics", f"metrics are at http://{address}/metrics", address=address)

    def _announce(self) -> None:
        device, capacity = self._terms.device, self._terms.capacity
        socket, handles = self._endpoint.path, self._registry.handles[0]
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

    async def _watch_device(self) -> None:
        while not self._registry.failure:
            await asyncio.sleep(_DEVICE_CHECK_SECONDS)
            try:
                await in_thread(self._terms.device.verify)
            except (DeviceError, LimitError) as error:
                self._fail_if_sticky(error)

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
        seconds = 0 if self._config.private else self._config.drain
        message = f"stopping: waiting up to {seconds:g} s for {len(clients)} client(s)"
        logs.info("draining", message, clients=len(clients))
        deadline = loop.time() + seconds
        while clients and loop.time() < deadline and not self._stop.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), 0.05)
