"""The benchmarks that need a GPU. Each module's ``run`` takes the name of a scale."""

from dataclasses import dataclass

from arena_core.sizes import GIB, KIB, MIB


@dataclass(frozen=True)
class Scale:
    rounds: int
    sizes: tuple[int, ...]
    traces: tuple[str, ...]
    kernel_bytes: int
    model_device: str
    model: tuple[int, int, int, int, int]  # layers, width, vocabulary, batch, tokens
    steps: int  # of training, in each round


SCALES = {
    "full": Scale(
        rounds=21,
        sizes=(256, 4 * KIB, MIB, 64 * MIB),
        traces=("bert_varlen", "generate_kv", "gpt2_adamw", "resnet_sgd"),
        kernel_bytes=GIB,
        model_device="cuda",
        model=(6, 768, 8192, 8, 512),
        steps=3,
    ),
    # Just enough to run the code. The stand-in driver cannot run PyTorch's kernels.
    "rehearsal": Scale(
        rounds=2,
        sizes=(4 * KIB,),
        traces=("generate_kv",),
        kernel_bytes=MIB,
        model_device="cpu",
        model=(1, 64, 32, 2, 8),
        steps=1,
    ),
}
