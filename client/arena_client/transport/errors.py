"""Turns a failed call back into the exception that the broker raised."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import grpc
from grpc_status import rpc_status

from arena_core import errors
from arena_proto import arena_pb2 as pb


class NotFoundError(errors.ArenaError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would show it in quotes


class ForbiddenError(errors.ArenaError, PermissionError):
    pass


_TYPES: dict[int, type[Exception]] = {
    pb.ERROR_KIND_BAD_ARGUMENT: ValueError,
    pb.ERROR_KIND_USE_AFTER_FREE: errors.UseAfterFreeError,
    pb.ERROR_KIND_CAPTURE: errors.CaptureError,
    pb.ERROR_KIND_SCOPE: errors.ScopeError,
    pb.ERROR_KIND_VERSION: errors.VersionError,
    pb.ERROR_KIND_UNKNOWN_ARENA: errors.BrokerUnavailableError,
    pb.ERROR_KIND_UNAVAILABLE: errors.BrokerUnavailableError,
    pb.ERROR_KIND_NOT_FOUND: NotFoundError,
    pb.ERROR_KIND_FORBIDDEN: ForbiddenError,
    pb.ERROR_KIND_DEVICE: errors.DeviceError,
}


class NoAnswerError(errors.BrokerUnavailableError):
    """The call may or may not have taken effect."""


def to_exception(failure: Any, socket: Path) -> Exception:
    status, detail = rpc_status.from_call(failure), pb.ErrorDetail()
    if not status or not any(each.Unpack(detail) for each in status.details):
        code = failure.code()
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.ArenaError(
                f"the broker at {socket} is too old for this call; restart it with this version "
                "of arena-broker"
            )
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return errors.ArenaError(f"the broker refused the call: {failure.details()}")
        late = code == grpc.StatusCode.DEADLINE_EXCEEDED
        return NoAnswerError(
            f"the broker at {socket} {'did not answer in time' if late else 'has gone away'}"
        )
    if detail.kind != pb.ERROR_KIND_OUT_OF_MEMORY:
        return _TYPES.get(detail.kind, errors.ArenaError)(status.message)
    figures = detail.out_of_memory
    return errors.OutOfMemoryError(
        status.message,
        requested=figures.requested,
        used=figures.used,
        limit=figures.limit,
        over_quota=figures.over_quota,
        largest_free=figures.largest_free,
        holders=[(holder.name, holder.nbytes) for holder in figures.holders],
    )
