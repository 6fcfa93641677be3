"""Small PyTorch programs for the operator checks. Each takes the device to run on.

Those in ``BUGS`` read unwritten memory once, on the lines that their comments mark. Those in
``CORRECT`` leave memory unwritten and never use it.
"""

import contextlib
import copy
import functools
import threading

import torch
from torch import nn

BUGS, CORRECT = {}, {}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def listed(table, dtypes=()):
    def add(function):
        for dtype in dtypes:
            name = f"{function.__name__}-{str(dtype).removeprefix('torch.')}"
            table[name] = functools.partial(function, dtype=dtype)
        if not dtypes:
            table[function.__name__] = function
        return function

    return add


def half_written(device, dtype=torch.float32):
    buffer = torch.empty(16, 8, dtype=dtype, device=device)  # allocated
    buffer[:8] = 1
    return buffer


@listed(BUGS, FLOATS + INTEGERS)
def summed(device, dtype):
    total = half_written(device, dtype).sum()  # used
    (total + 1).item()


@listed(BUGS, (torch.float16, torch.int32, torch.int64))
def one_counter_incremented(device, dtype):
    counts = torch.empty(10, dtype=dtype, device=device)  # allocated
    counts[3] += 1  # used


@listed(BUGS, (torch.bfloat16, torch.float64, torch.int64))
def moved_and_cast(device, dtype):
    moved = torch.cat([half_written("cpu").to(device, dtype).t().clone()] * 2)
    moved.sum().item()  # used


@listed(BUGS)
def result_never_looked_at(device):
    unwritten = torch.empty(8, device=device)  # allocated
    return unwritten * 2  # used


@listed(BUGS)
def legacy_constructor(device):
    weight = nn.Parameter(torch.Tensor(4, 4).to(device))  # allocated
    loss = nn.functional.linear(torch.ones(2, 4, device=device), weight).sum()  # used
    loss.backward()
    torch.optim.SGD([weight], lr=0.1).step()
    loss.item()


@listed(BUGS)
def made_from_the_meta_device(device):
    layer = nn.Linear(4, 4, bias=False, device="meta").to_empty(device=device)  # allocated
    layer(torch.ones(4, device=device)).sum().item()  # used


@listed(BUGS)
def as_an_index(device):
    rows = half_written("cpu", torch.int64)
    with contextlib.suppress(IndexError):
        torch.ones(4)[rows]  # used


@listed(BUGS)
def as_a_condition(device):
    flags = torch.empty(64, dtype=torch.bool, device=device)  # allocated
    torch.ones(64, device=device).masked_fill(flags, 0)  # used


@listed(BUGS)
def through_argmax(device):
    scores = half_written(device) @ torch.ones(8, 3, device=device)  # used
    scores.argmax(1).tolist()


@listed(BUGS)
def grown(device):
    totals = torch.zeros(4, device=device)
    totals.resize_(10)  # allocated
    totals.add_(1)  # used
    totals.tolist()


@listed(BUGS)
def copied_into_another_buffer(device):
    other = torch.zeros(32, 8, device=device)
    other[:16] = half_written(device)
    other.mean().item()  # used


@listed(BUGS)
def in_inference_mode(device):
    with torch.inference_mode():
        nn.functional.layer_norm(half_written(device).reshape(8, 16), (16,)).sum().item()  # used


@listed(BUGS)
def in_a_thread(device):
    def work():
        half_written(device).sum().item()  # used

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@listed(BUGS)
def in_backward(device):
    class Forgetful(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

        @staticmethod
        def backward(_, gradient):
            return gradient * half_written(device)  # used

    x = torch.ones(16, 8, device=device, requires_grad=True)
    Forgetful.apply(x).sum().backward()
    x.grad.norm().item()


@listed(CORRECT, FLOATS + INTEGERS)
def only_the_written_part(device, dtype):
    buffer = half_written(device, dtype)
    assert buffer[:8].sum().item() == 64
    assert torch.stack([buffer, copy.deepcopy(buffer)]).flip(2)[:, :8].sum().item() == 128
    assert (buffer * buffer)[:8].sum().item() == 64
    assert buffer.cpu().tolist()[0] == [1] * 8


@listed(CORRECT, (torch.float16, torch.float32, torch.int64, torch.uint8))
def masked_out(device, dtype):
    buffer, valid = half_written(device, dtype), torch.arange(16, device=device)[:, None] < 8
    assert torch.where(valid, buffer + 1, 0).sum().item() == 128
    assert (buffer + 1).masked_fill_(~valid, 0).sum().item() == 128
    assert (buffer + 1)[valid[:, 0]].sum().item() == 128
    assert ((buffer > 0) & valid).sum().item() == 64
    result = buffer + 1
    result[8:] = 0
    assert result.sum().item() == 128


@listed(CORRECT, (torch.uint8, torch.int16))
def every_value_written_one_at_a_time(device, dtype):
    for value in (*range(256), *([-23607, 32725] if dtype is torch.int16 else [])):
        buffer = torch.empty(64, dtype=dtype, device=device)
        buffer[:17] = value
        assert buffer[0].item() == buffer[:17].max().item() == value


@listed(CORRECT)
def sliced_after_a_model(device):
    scores = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(device)(half_written(device))
    scores.argmax(1)[:8].tolist()
    scores.max(1).indices[:8].tolist()
    torch.where(scores > 0, scores, 0)[:8].sum().item()
    assert scores.softmax(1).detach().cpu().numpy()[:8].sum() > 0


@listed(CORRECT)
def a_wholly_unwritten_chunk(device):
    results = torch.zeros(16, 8, device=device)
    for number, chunk in enumerate(half_written(device).chunk(4)):
        results[4 * number : 4 * number + 4] = chunk * 2
    joined = torch.cat([chunk.exp() for chunk in half_written(device).chunk(4)])
    assert (results + joined)[:8].isfinite().all()


@listed(CORRECT)
def scaled_and_then_loaded(device):
    weight = torch.empty(8, device=device).mul_(0.1)
    assert weight.copy_(torch.ones(8)).sum().item() == 8


@listed(CORRECT)
def filled_unseen(device):
    buffer = torch.empty(32)
    buffer.numpy()[:] = float("nan")
    assert buffer.to(device).isnan().sum().item() == 32


@listed(CORRECT)
def arguments_that_are_not_read(device):
    ones = torch.ones(4, 4, device=device)
    assert torch.addmm(torch.empty_like(ones), ones, ones, beta=0).sum().item() == 64
    assert torch.zeros_like(torch.empty_like(ones)).sum().item() == 0
    assert nn.functional.rrelu(ones.requires_grad_()).sum().item() == 16
