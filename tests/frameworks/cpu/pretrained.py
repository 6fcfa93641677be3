"""Fine-tunes real models plainly and under each mode of ``arena-broker run``, and compares.

python -m tests.frameworks.cpu.pretrained [--steps N] [MODEL ...]

Losses and generated tokens must be the same bit for bit, and debug mode must find nothing. The
arena's peak must be within 10% of the peak that PyTorch's profiler reports without an arena.
"""

import argparse
import re
import sys

from arena_core.sizes import format_size, parse_size
from tests.support.programs import EXAMPLES, output, python, run

MODELS = ["llama", "distilbert/distilgpt2"]
MODES = [[], ["--poison"], ["--debug"]]
TOLERANCE = 0.1

# Runs a program under the profiler, and prints the peak of its "Total Allocated". That leaves out
# memory-mapped files, such as safetensors weights, which no allocator places.
PROFILED = """
import runpy, sys, torch
del sys.argv[0]
with torch.profiler.profile(profile_memory=True) as profiler:
    runpy.run_path(sys.argv[0], run_name="__main__")
events = profiler.profiler.kineto_results.experimental_event_tree()
for event in events:
    events += event.children
print(max(getattr(event.extra_fields, "total_allocated", 0) for event in events))
"""


def command_for(model, steps):
    sizes = ["--batch=2", "--length=32", "--new-tokens=8"]
    return [EXAMPLES / "finetune.py", f"--model={model}", f"--steps={steps}", *sizes]


def profile(command):
    """Return what the program printed, and the profiler's peak."""
    *printed, peak = output(python("-c", PROFILED, *command)).splitlines(keepends=True)
    return "".join(printed), int(peak)


def arena_peak(done):
    return parse_size(re.search(r"peak (.*?) live", done.stderr)[1])


def compare(model, steps):
    """Print a line for each mode, and return whether all of them passed."""
    command = command_for(model, steps)
    plain, (_, expected_peak) = output(python(*command)), profile(command)
    print(f"{model}, plain Python: the profiler's peak is {format_size(expected_peak)}\n{plain}")
    passed = "nan" not in re.findall(r"loss (\S+)", plain)
    for flags in MODES:
        done = run("--device=host", *flags, *command)
        same, ratio = output(done) == plain, arena_peak(done) / expected_peak
        print(
            f"{' '.join([model, 'under run', *flags])}: {'identical' if same else 'DIFFERENT'}, "
            f"peak {format_size(arena_peak(done))}, {ratio:.3f} of the profiler's",
            flush=True,
        )
        passed &= same and abs(ratio - 1) <= TOLERANCE and "growth, not" not in done.stderr
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--steps", type=int, default=10, help="a leak takes 8 steps to show")
    options = parser.parse_args()
    results = [compare(model, options.steps) for model in options.models]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
