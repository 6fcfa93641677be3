"""Fine-tune a Hugging Face language model on the CPU, and then generate text with it.

This is an ordinary PyTorch program, and it prints the same with or without ``arena-broker run``:

    arena-broker run --device host --debug examples/finetune.py

It needs ``transformers``, and downloads distilgpt2. With ``--model llama`` it builds a small Llama
from its config instead, which reads bytes and downloads nothing.
"""

import argparse
import inspect
import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

Encode = Callable[[str], list[int]]
Decode = Callable[[list[int]], str]


def load(name: str) -> tuple[PreTrainedModel, Encode, Decode]:
    if name != "llama":
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name)
        return model, lambda text: tokenizer.encode(text, verbose=False), tokenizer.decode
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return (
        AutoModelForCausalLM.from_config(config),
        lambda text: list(text.encode()),
        lambda tokens: bytes(tokens).decode(errors="replace"),
    )


def train(model: PreTrainedModel, sequences: torch.Tensor, options: argparse.Namespace) -> None:
    loader = DataLoader(
        sequences, options.batch, shuffle=True, num_workers=2, multiprocessing_context="fork"
    )
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.rate)
    model.train()
    for step, batch in enumerate(itertools.islice(epochs, options.steps), 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:4}  loss {loss.item()!r}", flush=True)


def generate(model: PreTrainedModel, prompt: torch.Tensor, count: int) -> list[int]:
    tokens = model.eval().generate(
        prompt[None],
        attention_mask=torch.ones_like(prompt)[None],
        max_new_tokens=count,
        do_sample=True,
        pad_token_id=0,
    )
    return tokens[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on the CPU.")
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the Hub, a folder, or llama")
    add("--text", type=Path, help="what to train on (default: the source of Python's argparse)")
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=4)
    add("--length", type=int, default=64, help="tokens in a sequence")
    add("--rate", type=float, default=1e-4, help="the learning rate")
    add("--new-tokens", type=int, default=24)
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else inspect.getsource(argparse)

    torch.manual_seed(0)
    model, encode, decode = load(options.model)
    tokens = torch.tensor(encode(text))
    if len(tokens) < options.length:
        parser.error(f"the text has {len(tokens)} tokens, and --length is {options.length}")
    sequences = tokens.unfold(0, options.length, options.length)
    train(model, sequences, options)
    generated = generate(model, sequences[0, :8], options.new_tokens)
    print(f"tokens {generated}\ntext {decode(generated)!r}")


if __name__ == "__main__":
    main()
