"""PyTorch programs on the CPU, unedited, under ``arena-broker run``."""

import os
import re
import textwrap
from types import SimpleNamespace

import pytest

from arena_cli.run.gpus import torch_has_gpu
from tests import standin
from tests.support.programs import output, run


@pytest.fixture
def run_program(tmp_path, shared_broker):
    def run_text(text, *flags):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        return run(*flags, "--socket", shared_broker("host").socket, "train.py", cwd=tmp_path)

    return run_text


def test_a_leak_of_tensors_fails_the_run(run_program):
    program = """
        import torch
        model = torch.nn.Linear(256, 256)
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(20):
            out = model(torch.ones(1024, 256))
            out.mean().backward()
            optimizer.step()
            kept.append(out.detach())
    """
    done = run_program(program, "--debug")
    assert done.returncode == 3 and "1 finding" in done.stderr
    assert re.search(r"^leak: .* 1 MiB a step .*\n .*train.py:6 ", done.stderr, re.M)


def test_a_correct_program_passes_debug_mode_to_its_very_end(run_program, tmp_path):
    program = """
        import os, torch
        model = torch.nn.Linear(64, 100)
        optimizer, losses, predictions = torch.optim.AdamW(model.parameters()), [], []

        @torch.compile(backend="aot_eager")
        def predict(batch):
            torch.zeros(8 << 20).nonzero()  # a graph break that grows the arena
            return model(batch)

        for _ in range(12):
            out = predict(torch.ones(64, 64))
            loss = out.square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            predictions.append(out.detach())

        class Logger:
            def __del__(self, empty=torch.empty, write=os.write):
                poisoned, beyond_the_arena = empty(10).isnan().all(), empty(64 << 20).fill_(2)
                write(1, f"{poisoned.item()} {beyond_the_arena.max().item()}".encode())
        logger = Logger()
    """
    done = run_program(program, "--debug", "--record=trace.csv")
    assert output(done) == "True 2.0"
    assert "12 steps" in done.stderr and "0 findings" in done.stderr
    assert done.stderr.count("too slow to count as a leak") == 2
    assert f",{64 * 100 * 4}," in (tmp_path / "trace.csv").read_text()


def test_threads_neither_deadlock_on_the_generator_nor_abort_at_exit(run_program):
    program = """
        import faulthandler, threading, time, torch
        faulthandler.dump_traceback_later(30, exit=True)
        def prefetch():
            while True:
                torch.multinomial(torch.ones(1000), 8, replacement=True)
        for _ in range(3):
            threading.Thread(target=prefetch, daemon=True).start()
        for _ in range(20):
            time.sleep(0.002)
            torch.get_rng_state()
    """
    output(run_program(program, "--debug"))


def build(*, cuda, hip=None):
    backends = SimpleNamespace(cuda=SimpleNamespace(is_built=lambda: cuda))
    return SimpleNamespace(version=SimpleNamespace(hip=hip), backends=backends)


@pytest.mark.standin
def test_whether_pytorch_has_a_gpu(cuda_env):
    assert torch_has_gpu(build(cuda=True), cuda_env)
    assert torch_has_gpu(build(cuda=True, hip="6.4"), os.environ)
    assert not torch_has_gpu(build(cuda=False), cuda_env)
    assert not torch_has_gpu(build(cuda=True), standin.environment(devices=0))
    for hidden in ("", "-1"):
        assert not torch_has_gpu(build(cuda=True), cuda_env | {"CUDA_VISIBLE_DEVICES": hidden})
