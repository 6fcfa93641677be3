"""CUDA programs that exercise the allocator. Their kernels need not compute anything."""

import random
from collections.abc import Callable

import torch

Peaks = tuple[int, int]  # live and reserved bytes


def one_size() -> Callable[[], None]:
    device = torch.device("cuda", 0)

    def one_round() -> None:
        for _ in range(1000):
            torch.empty(1024, device=device)

    return one_round


def churn() -> Callable[[], None]:
    """Replace one of 2,000 tensors at random, with one of 64 B to 1 MiB."""
    device, choose = torch.device("cuda", 0), random.Random(0)
    live: dict[int, torch.Tensor] = {}
    plans = [
        [(choose.randrange(2000), int(2 ** choose.uniform(4, 18))) for _ in range(1000)]
        for _ in range(250)
    ]

    def one_round() -> None:
        for place, length in plans.pop():
            live[place] = torch.empty(length, device=device)

    return one_round


def _peaks() -> Peaks:
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]


def _tokens(sequences: int, length: int) -> torch.Tensor:
    return torch.randint(1000, (sequences, length)).cuda()


def _train(model: torch.nn.Module, loss: Callable[[], torch.Tensor], steps: int) -> Peaks:
    optimizer = torch.optim.AdamW(model.train().parameters())
    for _ in range(steps):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
    return _peaks()


def _language_model(name: str, **settings: int) -> torch.nn.Module:
    import transformers

    kind = getattr(transformers, name)
    with torch.device("cuda"):
        return kind(kind.config_class(**settings))


def gpt2() -> Callable[[], Peaks]:
    model, tokens = _language_model("GPT2LMHeadModel"), _tokens(4, 512)
    return lambda: _train(model, lambda: model(tokens, labels=tokens).loss, 4)


def bert_varlen() -> Callable[[], Peaks]:
    model, choose = _language_model("BertForMaskedLM", num_hidden_layers=4), random.Random(0)

    def loss() -> torch.Tensor:
        tokens = _tokens(16, choose.randint(32, 384))
        return model(tokens, labels=tokens).loss

    return lambda: _train(model, loss, 20)


def resnet50() -> Callable[[], Peaks]:
    import torchvision

    with torch.device("cuda"):
        model, images = torchvision.models.resnet50(), torch.zeros(32, 3, 224, 224)
    return lambda: _train(model, lambda: model(images).sum(), 3)


def decoding() -> Callable[[], Peaks]:
    model = _language_model("GPT2LMHeadModel", n_layer=4).eval()

    @torch.no_grad()
    def generate() -> Peaks:
        cache = model(_tokens(32, 16)).past_key_values
        for _ in range(200):
            model(_tokens(32, 1), past_key_values=cache)
            torch.cuda.synchronize()
        return _peaks()

    return generate
