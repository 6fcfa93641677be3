"""``arena-broker demo``: a training run through a private broker, then the three bugs."""

from __future__ import annotations

import argparse
import importlib.util
import logging
import os
import sys
import textwrap
from collections.abc import Sequence

import arena_client as ac
from arena_cli.demo import bugs, training
from arena_cli.demo.libraries import Library, library_for
from arena_core.sizes import format_size

_CAPACITY = "512MiB"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="arena-broker demo", description="Train a network, then plant three bugs."
    )
    parser.add_argument("--device", default="auto", metavar="N|host|auto")
    device = parser.parse_args(arguments).device
    if not importlib.util.find_spec("sklearn"):
        print("arena-broker demo: its data set needs scikit-learn: install it", file=sys.stderr)
        return 1
    if device == "auto" and not importlib.util.find_spec("cupy"):
        device = "host"
    logging.getLogger("arena").setLevel(logging.ERROR)  # the demo says itself when poison is on

    with ac.spawn(device, _CAPACITY, name="demo", poison=False, debug=False) as arena:
        library = library_for(arena)
        print(f"A broker serves {arena.device} at {arena.address}.")
        print(f"This process (pid {os.getpid()}) computes with {library.name} in its memory.\n")
        as_expected = _show_training(arena, library)
        for number, bug in enumerate(bugs.ALL, 1):
            as_expected &= _show_bug(number, bug, arena.address, library)
    if not as_expected:
        print("\nSomething above did not go as it should.", file=sys.stderr)
    return int(not as_expected)


def _show_training(arena: ac.Arena, library: Library) -> bool:
    print("Training a 64-128-10 network on scikit-learn's digits. Weights lie below the step")
    print("boundary, and each step's activations in a step scope.\n")
    print(f"{'step':>8} {'loss':>8} {'accuracy':>9} {'live':>11} {'reserved':>9} {'RPCs':>5}")
    rows = []
    for row in training.train(arena, library):
        rows.append(row)
        live, reserved = format_size(row.stats.live_bytes), format_size(row.stats.reserved_bytes)
        print(
            f"{row.stats.step:8} {row.loss:8.4f} {row.accuracy:9.1%} {live:>11} {reserved:>9} "
            f"{row.stats.rpcs:5}"
        )
    first, last = rows[0], rows[-1]
    made = last.stats.allocations - first.stats.allocations
    calls = last.stats.rpcs - first.stats.rpcs
    print(f"\nAccuracy is on held-out digits. After step 1: {made:,} allocations, {calls} RPCs.")
    return last.loss < first.loss and last.stats.reserved_bytes == first.stats.reserved_bytes


def _show_bug(number: int, bug: bugs.Bug, address: str, library: Library) -> bool:
    print(f"\nBug {number}: {bug.title}")
    as_expected = True
    for mode in ("lease", "rpc"):
        for guarded in (False, True):
            poison = guarded and bug.needs_poison
            with ac.connect(address, "bug", mode, "64MiB", poison, debug=False) as arena:
                outcome = bug.run(arena, library, guarded)
            label = f"  {mode:5}  {'with ' + bug.guard if guarded else 'without':12}  "
            print(
                textwrap.fill(outcome.text, 100, initial_indent=label, subsequent_indent=" " * 23)
            )
            as_expected &= outcome.safe == guarded
    return as_expected
