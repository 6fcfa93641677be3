"""Train a small causal transformer with AdamW.

On a GPU it is a plain PyTorch program, with a side stream for batches and an optional CUDA graph:

    arena-broker run --poison examples/torch_transformer.py --graph

On the CPU it shows how to move a model's parameters into arena storage, with no hook:

    python examples/torch_transformer.py --device cpu

Add --stock to leave them where they are. The losses are the same either way.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

WORDS, LENGTH, WIDTH, BATCH = 32, 16, 64, 16


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Linear(WORDS, WIDTH, bias=False)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, WORDS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, one_hot: Tensor) -> Tensor:
        return self.head(self.layers(self.words(one_hot) + self.places, self.mask, is_causal=True))


def batches(device: torch.device) -> Iterator[Tensor]:
    """Yield sequences that count upwards, each by its own stride."""
    generator = torch.Generator().manual_seed(0)
    side = torch.cuda.Stream() if device.type == "cuda" else None
    while True:
        start, stride = (torch.randint(n, (BATCH, 1), generator=generator) for n in (WORDS, 3))
        words = (start + (stride + 1) * torch.arange(LENGTH + 1)) % WORDS
        batch = nn.functional.one_hot(words, WORDS).float()
        if side is not None:
            with torch.cuda.stream(side):
                batch = batch.pin_memory().to(device, non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            batch.record_stream(torch.cuda.current_stream())
        yield batch


def as_graph(step: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    batch, warm_up = example.clone(), torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            step(batch)
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(batch)

    def replay(given: Tensor) -> Tensor:
        batch.copy_(given)
        graph.replay()
        return loss

    return replay


def train(model: nn.Module, device: torch.device, steps: int, graph: bool) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, capturable=graph)

    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        with sdpa_kernel(SDPBackend.MATH):  # its backward pass is deterministic
            logits = model(batch[:, :-1])
        loss = -(logits.log_softmax(-1) * batch[:, 1:]).sum(-1).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    source = batches(device)
    run = as_graph(step, next(source)) if graph else step
    for number in range(1, steps + 1):
        loss = run(next(source))
        if number == 1 or number % 20 == 0:
            print(f"step {number:4}  loss {loss.item()!r}")


@contextlib.contextmanager
def parameters_in_an_arena(model: nn.Module) -> Iterator[None]:
    import arena_client as ac

    with ac.spawn("host") as arena:
        for parameter in model.parameters():
            parameter.data = arena.from_array(parameter, persistent=True).torch()
        yield
        print(f"{arena.stats().live_bytes} bytes of parameters were in the arena")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small transformer with AdamW.")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--graph", action="store_true", help="replay the step as a CUDA graph")
    parser.add_argument("--stock", action="store_true", help="on the CPU, use no arena")
    options = parser.parse_args()
    device = torch.device(options.device)
    if options.graph and device.type != "cuda":
        parser.error("--graph needs a GPU")

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for results that repeat
    torch.manual_seed(0)
    model = Transformer().to(device)
    in_arena = device.type == "cpu" and not options.stock
    with parameters_in_an_arena(model) if in_arena else contextlib.nullcontext():
        train(model, device, options.steps, options.graph)


if __name__ == "__main__":
    main()
