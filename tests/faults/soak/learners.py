"""The fault run's PyTorch clients. Every loss and output must equal that of a run with no arena."""

import contextlib
import functools

import torch

import arena_client as ac
from tests.faults.soak import board, worker

_STEPS = 6


def _new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.GELU(), torch.nn.Linear(128, 32))


def _batch(step):
    return torch.arange(64 * 32.0).reshape(64, 32).add(step).sin()


def _train():
    """Yield the step's number, its loss and the model, after each step."""
    model = _new_model()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(_STEPS):
        loss = torch.nn.functional.mse_loss(model(_batch(step)), _batch(step + 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step, loss.item(), model


def _output(model):
    return model(_batch(0)).detach().numpy().tobytes()


@functools.cache
def expected():
    """Return each step's loss and the model's output after it. Call it first, before forking."""
    torch.set_num_threads(1)
    return [(loss, _output(model)) for _, loss, model in _train()]


@contextlib.contextmanager
def _refusals_as_errors():
    """PyTorch reports a refused allocation as a RuntimeError of its own."""
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise ac.OutOfMemoryError(str(error)) from None


class Trainer(worker.Taker):
    """Trains in turns, and publishes the weights after each step."""

    training = None

    def use_turn(self):
        # A step that a fault cuts short leaves no training behind, so the next starts afresh.
        training, self.training = self.training or _train(), None
        torch.set_grad_enabled(True)  # Ctrl-C inside the optimizer can leave it off
        with _refusals_as_errors(), self.arena.use("torch"):
            step, loss, model = next(training)
        assert loss == expected()[step][0], f"the loss of step {step} is wrong"
        self.row["losses"] += 1
        self.training = training if step + 1 < _STEPS else None
        self.arena.publish(worker.POLICY, {"step": torch.tensor(step), "model": model.state_dict()})


class Generator(worker.Worker):
    """Runs a module on the trainer's weights where they are published, and follows new versions."""

    def actions(self):
        return {board.WAITING: lambda: self.follow(worker.POLICY, self.generate)}

    def attach(self, name):
        attached, model = self.arena.attach(name, timeout=0.2), _new_model()
        attached.load_into(model, "model")
        self.model, self.attached = model, attached
        self.row["attaches"] += 1

    def generate(self, found):
        if found is self.attached:
            step = int(found["step"].read())
            with _refusals_as_errors(), self.arena.use("torch"):
                output = _output(self.model)
            assert output == expected()[step][1], f"the output after step {step} is wrong"
            self.row["outputs"] += 1
