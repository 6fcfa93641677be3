"""Interrupts each public call at every point in turn, and checks what is left after each."""

import argparse
import contextlib
import gc
import os
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy._core.multiarray import get_handler_name

from arena_client.arena import runtime_of
from arena_client.frameworks.torch import cpu
from arena_proto import arena_pb2 as pb
from tests.faults.interrupts.calls import CALLS, DATA
from tests.faults.interrupts.points import interrupt_at, points_of
from tests.support.brokers import Broker, eventually

_MOST_SPAWNS = 40  # each starts a broker


class Subject:
    """An arena that every interrupt must leave as it found it."""

    def __init__(self, broker, mode, debug):
        self.broker = broker
        self.arena = broker.connect(mode=mode, debug=debug, quarantine=0 if debug else None)
        self.weights = self.arena.from_array(DATA, persistent=True)
        with ThreadPoolExecutor() as other:  # this opens the channel that the listener will use
            other.submit(self.arena.publish, "w", {"w": DATA}).result()

    def state(self):
        arena, runtime = self.arena, runtime_of(self.arena)
        if arena.mode == "lease":
            assert not runtime.turns.in_use
            runtime.turns.give_up()
        arena.reset()  # raises if a scope is open
        arena.trim()
        assert np.array_equal(self.weights.read(), DATA)
        stats, status = arena.stats(), self.broker.status()
        clients = [(c.attached_bytes, c.spilled_bytes, c.awaited_bytes) for c in status.clients]
        return {
            "live blocks": stats.live_blocks,
            "capturing": stats.capturing,
            "reserved": (stats.reserved_bytes, status.reserved_bytes, status.claimed_bytes),
            "clients": clients,
            "hooks": (get_handler_name(), cpu.serves(runtime), len(runtime.observers)),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "the broker's descriptors": len(os.listdir(f"/proc/{self.broker.process.pid}/fd")),
            "children": Path(f"/proc/self/task/{os.getpid()}/children").read_text(),
        }

    def finish(self, name):
        """Make the calls that the work itself would have made after the interrupt."""
        if name == "pause":
            self.arena.resume()
        if name == "publish":
            buffers = self.broker.stub.ListBuffers(pb.ListBuffersRequest(), timeout=30).buffers
            if any(each.name == "new" for each in buffers):
                self.arena.unpublish("new")

    def require_state(self, wanted, seconds=10):
        """The listener and the broker finish some work in the background, so this waits."""
        changes = {}

        def restored():
            if changes:
                gc.collect()
                changes.clear()
            for key, now in self.state().items():
                # An earlier arena's descriptors may not have been closed when `wanted` was taken.
                if now > wanted[key] if "descriptors" in key else now != wanted[key]:
                    changes[key] = wanted[key], now
            return not changes

        try:
            eventually(restored, seconds)
        except AssertionError:
            if changes:
                raise AssertionError(f"before and after: {changes}") from None
            raise


def sweep(broker, name, mode, sample, chooser):
    """Return how many points were interrupted, and how many the call has."""
    function, needs = CALLS[name]
    subject = Subject(broker, mode, "debug" in needs)
    work, swallowed = partial(function, subject.arena), []
    sys.unraisablehook = lambda report: swallowed.append(repr(report.exc_value))
    with subject.arena:
        eventually(lambda: len(broker.status().clients) == 1)
        before = subject.state()
        work()  # imports and caches
        subject.require_state(before)
        gc.freeze()  # so that the collections after each point are quick
        points, count = points_of(work), 0
        subject.require_state(before)
        most = min(sample or len(points), len(points))
        if name == "spawn":
            most = 1 if sample else _MOST_SPAWNS
        for point in chooser.sample(points, most):
            try:
                reached, raised = interrupt_at(point, work)
                assert type(raised) is (KeyboardInterrupt if reached else type(None)), repr(raised)
                assert not swallowed, swallowed
                del raised
                subject.finish(name)
                subject.require_state(before)
            except Exception as error:
                raise AssertionError(f"{name} in {mode} mode, at {point}: {error}") from error
            count += reached
    return count, len(points)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=list(CALLS))
    parser.add_argument("--sample", type=int, help="try only this many points of each call")
    parser.add_argument("--device", default="host")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".*needs a with statement")  # interrupted before `with`
    chooser, total = random.Random(options.seed), 0
    with contextlib.closing(Broker(f"--device={options.device}", "--capacity=256MiB")) as broker:
        for name in options.calls:
            for mode in ("lease", "rpc"):
                if CALLS[name][1] <= {mode, options.device, "debug"}:
                    count, points = sweep(broker, name, mode, options.sample, chooser)
                    print(f"{name}, {mode}: {count} of {points} points", flush=True)
                    assert count
                    total += count
    print(f"{total} interrupts left nothing behind")


if __name__ == "__main__":
    main()
