"""Trains a transformer under one allocator, since PyTorch takes only one in a process.

For each number on its input it takes that many steps, and answers with a line of JSON.
"""

import contextlib
import json
import sys
import time

import torch
from torch import nn

import arena_client as ac
from benchmarks.gpu import SCALES, Scale

_ARENA_OPTIONS = {"arena": {}, "poison": {"poison": True}, "debug": {"debug": True}}


def _model(layers: int, width: int, vocabulary: int) -> nn.Module:
    def block() -> nn.Module:
        heads = width // 64
        return nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True
        )

    blocks = [block() for _ in range(layers)]
    return nn.Sequential(
        nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary)
    )


def serve(scale: Scale, arena: ac.Arena | None) -> None:
    layers, width, vocabulary, *batch_shape = scale.model
    on_gpu = scale.model_device == "cuda"
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    model = _model(layers, width, vocabulary).to(scale.model_device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        tokens = torch.randint(vocabulary, batch_shape, device=scale.model_device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for count in map(int, sys.stdin):
        start = time.perf_counter()
        for _ in range(count):
            with arena.step() if arena else contextlib.nullcontext():
                loss = step()
        last_loss = loss.item()  # waits for the GPU
        seconds = (time.perf_counter() - start) / count
        if arena:
            stats = arena.stats()
            if on_gpu and not stats.allocations:
                raise RuntimeError("PyTorch did not allocate from the arena")
            peak = stats.peak_reserved_bytes
        else:
            peak = torch.cuda.max_memory_reserved() if on_gpu else 0
        print(json.dumps({"seconds": seconds, "loss": last_loss, "peak": peak}), flush=True)


def main(variant: str, scale_name: str) -> None:
    scale = SCALES[scale_name]
    with contextlib.ExitStack() as stack:
        arena = None
        if variant in _ARENA_OPTIONS:
            arena = stack.enter_context(ac.spawn(0, **_ARENA_OPTIONS[variant]))
            if scale.model_device == "cuda":
                stack.enter_context(arena.use("torch"))
        serve(scale, arena)


if __name__ == "__main__":
    main(*sys.argv[1:])
