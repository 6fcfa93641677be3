"""Training steps under AdamW, on the CPU. Each returns its loss."""

from collections.abc import Callable
from functools import partial

import torch
import transformers

Step = Callable[[], float]


def _training(model: torch.nn.Module, **batch: torch.Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> float:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _gpt2(width: int, vocabulary: int, sequences: int, length: int) -> Step:
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=length,
        n_embd=width,
        n_layer=4,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    tokens = torch.randint(vocabulary, (sequences, length))
    return _training(transformers.GPT2LMHeadModel(config), input_ids=tokens, labels=tokens)


gpt = partial(_gpt2, 256, 50257, 2, 128)
gptsmallvocab = partial(_gpt2, 256, 2048, 4, 128)
gpttiny = partial(_gpt2, 64, 512, 2, 32)


def resnet() -> Step:
    """ResNet-10, on 12 images of 224 by 224 pixels."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[1] * 4, layer_type="basic", num_labels=100
    )
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(12, 3, 224, 224), torch.randint(100, (12,))
    return _training(model, pixel_values=images, labels=labels)
