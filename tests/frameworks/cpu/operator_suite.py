"""Runs the samples in PyTorch's operator database with and without ``run --poison``, and compares.

python -m tests.frameworks.cpu.operator_suite [--dtype float32] [--samples N] [OPERATOR ...]

A sample's outcome is a hash of the bits of its results and gradients, or the type of its error.
"""

import argparse
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.programs import ROOT

_UNINITIALISED = "returns uninitialised memory, which is poison under the hook"
# Under poison it gives the same bits as under torch.use_deterministic_algorithms, which also fills.
_GELSY = "its gelsy driver reads uninitialised memory, and varies from call to call with no hook"

# Operators whose results the hook is known to change, and why. Any other difference fails the run.
EXPLAINED = dict.fromkeys(
    ["empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"],
    _UNINITIALISED,
) | dict.fromkeys(["linalg.lstsq", "linalg.lstsq.grad_oriented"], _GELSY)


def tensors_in(value):
    import torch
    from torch.utils._pytree import tree_leaves

    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def fingerprint(value):
    import torch
    from torch.utils._pytree import tree_leaves

    digest = hashlib.sha256()
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            dense = torch.empty(leaf.shape, dtype=leaf.dtype).copy_(leaf.detach().to_dense())
            digest.update(f"{leaf.dtype} {leaf.shape}".encode())
            digest.update(dense.reshape(-1).view(torch.uint8).numpy().tobytes())
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:16]


def outcome_of(operator, sample):
    import torch

    inputs = tensors_in([sample.input, sample.args, sample.kwargs])
    torch.default_generator.manual_seed(0)
    try:
        result = operator(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return f"raised {type(error).__name__}"
    forward = fingerprint(result)
    outputs = [each for each in tensors_in(result) if each.requires_grad]
    if not outputs:
        return forward
    try:
        ones = [torch.ones_like(each) for each in outputs]
        wanted = [each for each in inputs if each.requires_grad]
        gradients = torch.autograd.grad(outputs, wanted, ones, allow_unused=True)
    except Exception as error:
        return f"{forward}, backward raised {type(error).__name__}"
    return f"{forward}, backward {fingerprint(gradients)}"


def collect(options):
    """Return the outcome of each sample, by operator."""
    import torch
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_utils import set_rng_seed

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dtype, outcomes = getattr(torch, options.dtype), {}
    for operator in op_db:
        chosen = not options.operators or operator.full_name in options.operators
        if chosen and operator.supports_dtype(dtype, "cpu"):
            set_rng_seed(0)
            backward = dtype in operator.supported_backward_dtypes("cpu")
            # sample_inputs() inspects the stack, which takes longer than the samples do.
            samples = operator.sample_inputs_func(operator, "cpu", dtype, backward)
            outcomes[operator.full_name] = [
                outcome_of(operator, each) for each in itertools.islice(samples, options.samples)
            ]
    return outcomes


def collect_in_a_child(launcher, arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes.json")
        command = [sys.executable, *launcher, "-m", __spec__.name, f"--write={path}", *arguments]
        # Some samples come from a set of strings, so their order depends on the hash seed.
        subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "0"}, check=True)
        return json.loads(path.read_text())


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="(default: all)")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, help="the most for each operator (default: all)")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.write:
        options.write.write_text(json.dumps(collect(options)))
        return 0

    launchers = [[], ["-m", "arena_cli", "run", "--device=host", "--poison"]]
    with ThreadPoolExecutor() as pool:
        plain, hooked = pool.map(collect_in_a_child, launchers, [arguments] * 2)
    changed = Counter(
        name
        for name in plain
        for before, after in itertools.zip_longest(plain[name], hooked[name])
        if before != after
    )
    for name, count in changed.items():
        print(f"{name}: {count} of {len(plain[name])}: {EXPLAINED.get(name, 'NOT EXPLAINED')}")
    outcomes = [each for samples in plain.values() for each in samples]
    print(
        f"{changed.total()} of {len(outcomes)} samples differ, in {len(changed)} of {len(plain)} "
        f"operators. Without the hook, {sum(each.startswith('raised') for each in outcomes)} "
        f"raise, and {sum('backward raised' in each for each in outcomes)} more do in backward."
    )
    return int(not outcomes or bool(changed.keys() - EXPLAINED.keys()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
