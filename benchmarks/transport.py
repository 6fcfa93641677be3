"""Calls to the broker, and reads in both modes."""

from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np

import arena_client as ac
from arena_core.sizes import MIB
from arena_proto import addresses
from arena_proto import arena_pb2 as pb
from arena_proto.addresses import GRPC_OPTIONS
from arena_proto.arena_pb2_grpc import ArenaServiceStub
from benchmarks import bare_grpc
from benchmarks.harness import Row, Trial, at_least, at_most, compare, interleave, show, timed

_READ_BYTES = 256 * MIB


def _then(trial: Trial, tidy: Callable[[], object]) -> Trial:
    def both() -> float:
        seconds = trial()
        tidy()
        return seconds

    return both


def calls(address: str, bare: grpc.Channel) -> list[Row]:
    empty = bare.unary_unary(bare_grpc.EMPTY)
    target = addresses.grpc_target(Path(address))
    with (
        grpc.insecure_channel(target, GRPC_OPTIONS) as channel,
        ac.connect(address) as leased,
    ):
        stub = ArenaServiceStub(channel)
        token = stub.OpenArena(pb.OpenArenaRequest(name="benchmark")).token

        def allocs(count: int, repeat: int) -> Trial:
            sizes = [4096] * count
            trial = timed(lambda: stub.Alloc(pb.AllocRequest(token=token, sizes=sizes)), repeat)
            return _then(trial, lambda: stub.Reset(pb.ResetRequest(token=token)))

        def lease_and_return() -> None:
            leased.alloc(2 * MIB).free()
            assert leased.trim() == 2 * MIB

        trials = {
            "empty": timed(lambda: empty(b""), 50),
            "one": allocs(1, 50),
            "batch": allocs(1000, 5),
            "lease": timed(lease_and_return, 10),
        }
        times = interleave(trials, rounds=61, warm_up=3)
        stub.CloseArena(pb.CloseArenaRequest(token=token))
    return [
        compare(work, "an empty `grpc.aio` call", times[name], times["empty"], goal)
        for work, name, goal in [
            ("one `Alloc` RPC", "one", at_most(1.25)),
            ("1,000 allocations in one RPC", "batch", at_most(10)),
            ("leasing and returning 2 MiB", "lease", at_most(4)),
        ]
    ]


def reads(leased: ac.Arena, bare: grpc.Channel) -> list[Row]:
    array = np.ones(_READ_BYTES, np.uint8)
    out = np.ones_like(array)
    stream = bare.unary_stream(bare_grpc.STREAM)

    def drain() -> None:
        if sum(map(len, stream(b"%d" % _READ_BYTES))) != _READ_BYTES:
            raise RuntimeError("the bare stream ended early")

    def row(work: str, beside: str, ours: Trial, theirs: Trial, least: float) -> Row:
        times = interleave({"ours": ours, "theirs": theirs})
        return compare(work, beside, *times.values(), at_least(least), nbytes=_READ_BYTES)

    with ac.connect(leased.address, mode="rpc") as remote:
        near, far = leased.from_array(array), remote.from_array(array)
        return [
            row(
                "`read(out)` of 256 MiB, `lease` mode",
                "`numpy.copyto`",
                timed(lambda: near.read(out)),
                timed(lambda: np.copyto(out, array)),
                0.9,
            ),
            row(
                "`read(out)` of 256 MiB over gRPC",
                "a bare gRPC stream",
                timed(lambda: far.read(out)),
                timed(drain),
                0.8,
            ),
        ]


def run() -> list[Row]:
    with bare_grpc.channel() as bare, ac.spawn("host") as arena:
        return calls(arena.address, bare) + reads(arena, bare)


if __name__ == "__main__":
    show(run())
