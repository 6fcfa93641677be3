"""Real programs give the same bits on the broker as off it."""

import re

import pytest

from tests.support.programs import EXAMPLES, output, python, run

FIT = """
import hashlib, warnings
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
warnings.simplefilter("ignore")
model = MLPClassifier((64, 32), max_iter=10, random_state=0).fit(*load_digits(return_X_y=True))
print(hashlib.sha256(b"".join(w.tobytes() for w in model.coefs_ + model.intercepts_)).hexdigest())
print(model.loss_ < 1)
"""


def allocations(done, device):
    return int(
        re.search(rf"{device}, on .*: ([\d,]+) allocations", done.stderr)[1].replace(",", "")
    )


def test_numpy_example_in_debug_mode(shared_broker):
    command = (EXAMPLES / "numpy_mlp.py", "--steps=20")
    done = run("--debug", "--socket", shared_broker("host").socket, *command)
    assert output(done) == output(python(*command))
    assert allocations(done, "host") > 1000 and " 0 findings" in done.stderr


def test_a_scikit_learn_fit_with_poison(shared_broker, tmp_path):
    (script := tmp_path / "fit.py").write_text(FIT)
    done = run("--poison", "--socket", shared_broker("host").socket, script)
    assert output(done) == output(python(script)) and done.stdout.endswith("True\n")
    assert allocations(done, "host") > 1000


def test_transformer_example_with_its_parameters_in_an_arena(capsys):
    import torch

    from examples import torch_transformer as example

    reports = []
    for in_arena in (False, True):
        torch.manual_seed(0)
        model = example.Transformer()
        if in_arena:
            with example.parameters_in_an_arena(model):
                example.train(model, torch.device("cpu"), 20, graph=False)
        else:
            example.train(model, torch.device("cpu"), 20, graph=False)
        reports.append(capsys.readouterr().out.splitlines())
    assert reports[1][:-1] == reports[0]
    assert float(reports[0][-1].split()[-1]) < float(reports[0][0].split()[-1])
    assert int(reports[1][-1].split()[0]) >= sum(each.nbytes for each in model.parameters())


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "command",
    [
        ["cupy_graph.py"],
        ["torch_transformer.py", "--device=cuda"],
        ["torch_transformer.py", "--device=cuda", "--graph"],
    ],
    ids=" ".join,
)
def test_gpu_training_matches_the_stock_allocator_bit_for_bit(command):
    command = [EXAMPLES / command[0], *command[1:]]
    stock = output(python(*command))
    assert "nan" not in stock and stock.count("loss") == 6
    for flags in ([], ["--poison"], ["--debug"]):
        done = run(*flags, *command)
        assert output(done) == stock, flags
        assert allocations(done, "cuda:0") > 100


EVERYDAY = """
import cupy, torch
big = 768 << 20
x = torch.empty(big, dtype=torch.uint8, device="cuda")
assert torch.cuda.memory_allocated() == big <= torch.cuda.memory_reserved()
for refused, make in (
    (torch.OutOfMemoryError, lambda: torch.empty_like(x)),
    (cupy.cuda.memory.OutOfMemoryError, lambda: cupy.empty(big, "uint8")),
):
    try:
        make()
        raise SystemExit("the quota was exceeded")
    except refused:
        pass
del x
cupy.empty(big, "uint8")
torch.cuda.empty_cache()
torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_allocated() < big and torch.cuda.memory_reserved() < big
torch.backends.cudnn.benchmark = True
torch.nn.Conv2d(3, 8, 3).cuda()(torch.ones(2, 3, 8, 8, device="cuda")).sum().backward()
assert torch.compile(lambda t: t + 1, backend="cudagraphs")(torch.ones(4).cuda()).sum() == 8
"""


@pytest.mark.gpu
def test_gpu_refusals_statistics_and_limits(tmp_path):
    (script := tmp_path / "everyday.py").write_text(EVERYDAY)
    done = run("--quota=1GiB", script)
    output(done)
    assert "cuDNN autotuning" not in done.stderr and done.stderr.count("without CUDA graphs") == 1
