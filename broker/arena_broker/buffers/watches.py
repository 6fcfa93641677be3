"""Tells readers when a newer version is published.

Each waiting reader has a socket, which the broker closes to wake it. So a reader also wakes if the
broker dies, and the broker never waits for a reader.
"""

from __future__ import annotations

import asyncio
import socket
from dataclasses import dataclass

from arena_broker.clients.client import Client
from arena_broker.errors import check_count
from arena_proto import limits, link_pb2


@dataclass(frozen=True)
class _Watch:
    client: Client
    request: link_pb2.Watch


class Watches:
    def __init__(self) -> None:
        self._waiting: dict[socket.socket, _Watch] = {}

    def open(self, client: Client, request: link_pb2.Watch, current: int) -> socket.socket:
        """Return the reader's end of a new watch. ``current`` is 0 if nothing is published."""
        waiting = sum(watch.client is client for watch in self._waiting.values())
        check_count(waiting + 1, limits.WATCHES, "waits for a version at once")
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.send(link_pb2.Watching(version=current).SerializeToString())
        if current > request.newer_than:
            ours.close()
        else:
            self._waiting[ours] = _Watch(client, request)
            asyncio.get_running_loop().add_reader(ours, self._end, ours)  # the reader gave up
        return theirs

    def wake(self, name: str, version: int) -> None:
        for ours, watch in self._waiting.copy().items():
            if watch.request.name == name and version > watch.request.newer_than:
                self._end(ours)

    def _end(self, ours: socket.socket) -> None:
        asyncio.get_running_loop().remove_reader(ours)
        del self._waiting[ours]
        ours.close()
