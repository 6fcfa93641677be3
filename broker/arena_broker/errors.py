"""The broker's own errors, and the gRPC status that each error becomes."""

from __future__ import annotations

import errno
from typing import cast

import grpc
from google.rpc import status_pb2
from grpc_status import rpc_status

from arena_broker import logs, messages
from arena_core import errors
from arena_core.records import BlockInfo
from arena_proto import arena_pb2 as pb

_MESSAGE_BYTES = 1500  # a status travels in metadata, which gRPC limits to 8 KiB


class StartupError(Exception):
    """Why the broker cannot start, in one sentence."""


class UnknownArenaError(errors.ArenaError):
    """The token is not that of an open arena."""


class NotFoundError(errors.ArenaError):
    """There is no such block, segment or buffer."""


class ForbiddenError(errors.ArenaError):
    """The buffer belongs to another user."""


class LimitError(errors.ArenaError):
    """A limit on something other than bytes has been reached."""


class DeadBlockError(errors.UseAfterFreeError):
    def __init__(self, block_id: int, block: BlockInfo | None) -> None:
        cause = f" by {block.cause}" if block else ""
        super().__init__(f"block {block_id} was reclaimed{cause}")
        self.block = block


_Code = grpc.StatusCode
# An error's kind and status code come from the first row that matches it.
_KINDS: list[tuple[type[Exception], pb.ErrorKind.ValueType, grpc.StatusCode]] = [
    (errors.UseAfterFreeError, pb.ERROR_KIND_USE_AFTER_FREE, _Code.FAILED_PRECONDITION),
    (errors.OutOfMemoryError, pb.ERROR_KIND_OUT_OF_MEMORY, _Code.RESOURCE_EXHAUSTED),
    (errors.CaptureError, pb.ERROR_KIND_CAPTURE, _Code.FAILED_PRECONDITION),
    (errors.ScopeError, pb.ERROR_KIND_SCOPE, _Code.FAILED_PRECONDITION),
    (errors.VersionError, pb.ERROR_KIND_VERSION, _Code.ABORTED),
    (errors.BrokerUnavailableError, pb.ERROR_KIND_UNAVAILABLE, _Code.UNAVAILABLE),
    (errors.DeviceError, pb.ERROR_KIND_DEVICE, _Code.INTERNAL),
    (UnknownArenaError, pb.ERROR_KIND_UNKNOWN_ARENA, _Code.UNAUTHENTICATED),
    (NotFoundError, pb.ERROR_KIND_NOT_FOUND, _Code.NOT_FOUND),
    (ForbiddenError, pb.ERROR_KIND_FORBIDDEN, _Code.PERMISSION_DENIED),
    (LimitError, pb.ERROR_KIND_LIMIT, _Code.RESOURCE_EXHAUSTED),
    (errors.ArenaError, pb.ERROR_KIND_UNSPECIFIED, _Code.FAILED_PRECONDITION),
    (ValueError, pb.ERROR_KIND_BAD_ARGUMENT, _Code.INVALID_ARGUMENT),
    (Exception, pb.ERROR_KIND_UNSPECIFIED, _Code.INTERNAL),  # a bug in the broker
]
# The reason that a failed call is counted under. The ledger counts refusals of memory itself.
REFUSALS: dict[type[Exception], str] = {
    LimitError: "limit",
    ForbiddenError: "forbidden",
    UnknownArenaError: "token",
    errors.BrokerUnavailableError: "unavailable",
}
# What the system may refuse, and the limit to look at.
_SHORTAGES = {
    errno.ENOMEM: "its memory and its `ulimit -v`",
    errno.ENOSPC: "the disk that holds its socket",
    errno.EDQUOT: "its disk quota",
    errno.EFBIG: "its `ulimit -f`",
    errno.EMFILE: "its `ulimit -Hn`",
    errno.ENFILE: "fs.file-max",
}


def to_status(error: Exception) -> grpc.Status:
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        logs.warning("shortage", f"the system refused the broker: {error}")
        limit = _SHORTAGES[error.errno]
        error = LimitError(f"the system refused the broker: {error.strerror}; check {limit}")
    message = str(error)
    matched, kind, code = next(row for row in _KINDS if isinstance(error, row[0]))
    if matched is Exception:
        logs.error("bug", "a call failed unexpectedly", error)
        message = repr(error)
    detail = pb.ErrorDetail(kind=kind)
    if isinstance(error, DeadBlockError) and error.block:
        detail.block.CopyFrom(messages.block(error.block))
    if isinstance(error, errors.OutOfMemoryError):
        for name in ("requested", "used", "limit", "over_quota", "largest_free"):
            setattr(detail.out_of_memory, name, getattr(error, name))
        for name, nbytes in error.holders:
            detail.out_of_memory.holders.add(name=_clip(name, 120), nbytes=nbytes)
    status = status_pb2.Status(code=code.value[0], message=_clip(message, _MESSAGE_BYTES))
    status.details.add().Pack(detail)
    return cast(grpc.Status, rpc_status.to_status(status))


def _clip(text: str, nbytes: int) -> str:
    """Cut text so that its percent-encoded form is about this long at most."""
    encoded = text.encode(errors="backslashreplace")  # a file name may hold lone surrogates
    return encoded[: nbytes if text.isascii() else nbytes // 2].decode(errors="ignore")


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"{count} {what} is over the limit of {limit}")
