"""Starts the broker, serves, and stops it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import resource
import shutil
import signal
import sys
from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from arena_broker import config as configuration
from arena_broker import holdings, startup
from arena_broker.buffers import Buffers
from arena_broker.config import Config
from arena_broker.endpoint import Endpoint
from arena_broker.errors import StartupError
from arena_broker.ledger import Ledger
from arena_broker.link import Links
from arena_broker.registry import Registry
from arena_broker.service import SERVICE, method_handlers
from arena_broker.service.arenas import ArenaCalls
from arena_broker.service.blocks import BlockCalls
from arena_broker.service.buffers import BufferCalls
from arena_broker.service.data import DataCalls
from arena_broker.tasks import Tasks, in_thread
from arena_broker.terms import Terms, choose_capacity
from arena_core.devices.base import Device
from arena_core.errors import ArenaError, DeviceError
from arena_core.sizes import format_size
from arena_proto import addresses, limits

_log = logging.getLogger("arena.broker")

_DEVICE_CHECK_SECONDS = 1.0
_SPARE_LINKS = 64  # connections beyond --max-clients, so that a refusal can be explained


def main(arguments: Sequence[str], epilog: str = "") -> int:
    config = configuration.parse(arguments, os.environ, epilog)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    # The broker keeps a descriptor for every segment.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        device = startup.choose_device(config.device)
        path = config.socket or addresses.socket_path(addresses.socket_in(config.dir, device.uuid))
        endpoint = Endpoint(path, config.group)
        handles = startup.choose_handles(config, device)
        asyncio.run(_serve(config, device, endpoint, handles))
    except (StartupError, ArenaError, OSError, ValueError) as error:
        print(f"arena-broker: {error}", file=sys.stderr)
        return 1
    return 0


async def _serve(config: Config, device: Device, endpoint: Endpoint, handles: list[str]) -> None:
    survivors = list(holdings.survivors(endpoint.holdings))
    inherited = dict(entry for _, each in survivors for entry in (*each.leased, *each.attached))
    terms = Terms(config, device, choose_capacity(config, device, sum(inherited.values())))
    ledger = Ledger(device, terms.capacity, zero=config.zero, trim_wait=config.trim_wait)
    daemon = Daemon(terms, endpoint)
    # gRPC is bound first, so that a client which has been greeted can always call.
    with endpoint.binding(endpoint.path):
        daemon.server.add_insecure_port(addresses.grpc_target(endpoint.path))
    links = Links(endpoint.bind_link(), config.max_clients + _SPARE_LINKS)
    registry = Registry(terms, ledger, links, Tasks(), endpoint.holdings, handles)
    registry.add_survivors(survivors)
    await daemon.run(registry)


class Daemon:
    def __init__(self, terms: Terms, endpoint: Endpoint) -> None:
        self.server = grpc.aio.server(
            options=[("grpc.max_receive_message_length", limits.MESSAGE_BYTES)]
        )
        self._terms = terms
        self._config = terms.config
        self._endpoint = endpoint
        self._health = health.aio.HealthServicer()
        self._stop = asyncio.Event()

    async def run(self, registry: Registry) -> None:
        self._watch_for_stop()
        await self._add_services(registry)
        await self.server.start()
        self._announce(registry)
        registry.tasks.start(registry.sweep())
        if self._terms.device.ordinal is not None:
            registry.tasks.start(self._watch_device(registry))

        await self._stop.wait()
        await self._refuse(registry, "the broker is stopping")
        await self._drain(registry)
        self._endpoint.remove_sockets()
        await self.server.stop(grace=1.0)
        if self._config.private:
            shutil.rmtree(self._endpoint.path.parent, ignore_errors=True)
        _log.info("stopped")
        # Nothing is unwound. Survivors keep their segments and their holdings files, exactly as
        # after a crash, and the kernel frees the rest.
        logging.shutdown()
        os._exit(0)

    def _watch_for_stop(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        if self._config.private:
            loop.add_reader(0, self._caller_gone)

    def _caller_gone(self) -> None:
        asyncio.get_running_loop().remove_reader(0)
        self._stop.set()

    async def _add_services(self, registry: Registry) -> None:
        def on_error(error: Exception) -> None:
            if isinstance(error, DeviceError) and error.sticky:
                registry.tasks.start(self._device_failed(registry, error))

        groups = [
            ArenaCalls(registry),
            BlockCalls(registry),
            DataCalls(registry),
            BufferCalls(registry, Buffers(registry.ledger, self._terms)),
        ]
        handlers = method_handlers(groups, on_error)
        generic = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        self.server.add_generic_rpc_handlers([generic])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        await self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.server)

    def _announce(self, registry: Registry) -> None:
        device = self._terms.device
        if self._config.poison or self._config.debug:
            _log.warning("poison is on: every reclaim costs a fill, so use it for debugging")
        _log.info(
            "serving %s (%s) on %s: capacity %s, %s handles",
            device.name,
            device.model,
            self._endpoint.path,
            format_size(self._terms.capacity),
            registry.handles[0],
        )

    async def _watch_device(self, registry: Registry) -> None:
        while not registry.refusal:
            await asyncio.sleep(_DEVICE_CHECK_SECONDS)
            try:
                await in_thread(self._terms.device.verify)
            except DeviceError as error:
                if error.sticky:
                    await self._device_failed(registry, error)

    async def _device_failed(self, registry: Registry, error: DeviceError) -> None:
        if not registry.refusal:
            _log.error("the device has failed, and the broker must be restarted: %s", error)
            await self._refuse(registry, f"the broker's device has failed: {error}")

    async def _refuse(self, registry: Registry, reason: str) -> None:
        registry.refusal = reason
        await self._health.enter_graceful_shutdown()

    async def _drain(self, registry: Registry) -> None:
        """Give clients a while to finish. A second signal ends the wait."""
        self._stop.clear()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (0 if self._config.private else self._config.drain)
        while registry.clients and loop.time() < deadline and not self._stop.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stop.wait(), 0.05)
