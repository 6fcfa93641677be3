"""A trainer and a generator that do not fit in memory together take turns, and hand weights over.

    python examples/trainer_and_generator.py

The generator samples answers to sums from the newest policy. The trainer learns from the right
ones, and publishes the next policy. It needs no GPU: both use a broker for the host's memory.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from torch import nn

import arena_client as ac

CAPACITY = "48MiB"
TURN = "36MiB"  # the rest is for two versions of the policy, and for the samples
DIGITS, WIDTH, SAMPLES, BATCH = 4, 1024, 3584, 128
PATIENCE = 120  # seconds


def new_policy() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(DIGITS * DIGITS, WIDTH),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, 2 * DIGITS - 1),
    )


def train(address: str, rounds: int) -> int:
    torch.manual_seed(0)
    with ac.connect(address, name="trainer", timeout=PATIENCE) as arena, arena.use("torch"):
        with arena.turn(TURN):
            policy = new_policy()
            optimizer = torch.optim.AdamW(policy.parameters(), 1e-4)
            version = arena.publish("policy", policy.state_dict())
        for _ in range(rounds - 1):
            # The weights and the optimizer's state make way too, and return to the same addresses.
            with arena.paused():
                samples = arena.attach("samples", newer_than=version - 1, timeout=PATIENCE).torch()
            with arena.turn(TURN):
                batches = zip(
                    samples["sums"].split(BATCH), samples["answers"].split(BATCH), strict=True
                )
                for sums, answers in batches:
                    nn.functional.cross_entropy(policy(sums), answers).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                version = arena.publish("policy", policy.state_dict())
        return arena.stats().peak_live_bytes


def generate(address: str, rounds: int) -> int:
    torch.manual_seed(1)
    with ac.connect(address, name="generator", timeout=PATIENCE) as arena, arena.use("torch"):
        with torch.device("meta"):
            policy = new_policy()
        weights = arena.attach("policy", timeout=PATIENCE)
        weights.load_into(policy)
        for done in range(rounds):
            weights.refresh(newer_than=done, timeout=PATIENCE)  # no copy, and no new addresses
            with arena.turn(TURN):
                sums = torch.randint(DIGITS * DIGITS, (SAMPLES,))
                answers = policy(sums).softmax(1).multinomial(1).squeeze(1)
                right = answers == sums // DIGITS + sums % DIGITS
                print(f"policy {weights.version}: {right.float().mean():.0%} right", flush=True)
                arena.publish("samples", {"sums": sums[right], "answers": answers[right]})
        return arena.stats().peak_live_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with pool, ac.spawn("host", CAPACITY, timeout=PATIENCE) as arena:
        jobs = {pool.submit(job, arena.address, rounds): job for job in (train, generate)}
        peaks = {jobs[done]: done.result() / 2**20 for done in as_completed(jobs)}
    print(f"peaks of {peaks[train]:.0f} MiB and {peaks[generate]:.0f} MiB, within {CAPACITY}")


if __name__ == "__main__":
    main()
