"""Growth in real NumPy and PyTorch programs: which is a leak, and which is only mentioned."""

import collections
import os

import numpy as np
import pytest
import torch

from arena_client.arena import runtime_of
from arena_core.sizes import KIB, MIB
from tests.support.places import tag

BLOCK = 128 * KIB


def block():
    return np.ones(BLOCK, np.uint8)  # block


def mentions(arena):
    return runtime_of(arena).log.mentions


@pytest.fixture
def arena(open_host):
    opened = open_host(quarantine="1MiB")
    with opened.use("numpy"), opened.use("torch"):
        yield opened


def test_a_loop_with_no_steps_is_warned_of_at_once_and_its_size_is_only_the_growth(arena, caplog):
    def make(size):
        return np.ones(size, np.uint8)  # leak

    history = []
    for size in [8 * MIB] + [0] * 3 + [BLOCK] * 200:
        history.append(make(size))
    assert "go on growing" in caplog.text and "# leak" in caplog.text
    (leak,) = arena.findings()
    assert (leak.kind, tag(leak.allocated)) == ("leak", "leak")
    assert leak.nbytes == pytest.approx(200 * BLOCK, rel=0.02)


def test_a_check_of_all_memory_is_not_a_use(arena):
    history = [block() for _ in range(200)]
    arena.check()
    assert [each.nbytes for each in arena.findings()] == [pytest.approx(len(history) * BLOCK, 0.02)]


def test_growth_within_each_epoch_is_logged_before_the_program_ends(arena):
    for _ in range(3):
        losses = []
        for _ in range(160):
            losses.append(block())
    del losses
    (leak,) = runtime_of(arena).log.found
    assert tag(leak.allocated) == "block" and "time after time" in leak.summary
    assert leak.nbytes == pytest.approx(160 * BLOCK, rel=0.02)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_small_slice_that_holds_a_large_base_is_logged_at_once_even_if_it_is_used(arena, ones):
    firsts = [ones(1 << 15)[:4] for _ in range(300)]  # sliced
    (leak,) = runtime_of(arena).log.found
    assert tag(leak.allocated) == "sliced" and "copy the view" in leak.summary
    assert sum(each.sum() for each in firsts) == 1200
    assert [each.nbytes for each in arena.findings()] == [
        pytest.approx(300 * firsts[0].itemsize << 15, rel=0.02)
    ]


def test_a_running_loss_is_a_leak_although_its_graphs_hold_no_tensors(arena):
    model, total = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8))), 0
    for _ in range(150):
        loss = model(torch.ones(4, 8)).square().mean()
        loss.backward()
        total = total + loss  # total
    (leak,) = runtime_of(arena).log.found
    assert tag(leak.allocated) == "total" and ".item()" in leak.summary


def test_kept_outputs_are_a_leak_by_their_size_while_their_graphs_are_still_small(arena):
    model, kept = torch.nn.Linear(4, 256), []
    for _ in range(30):
        with arena.step():
            kept.append(model(torch.ones(1024, 4)))  # outputs
            kept[-1].mean().backward()
    (leak,) = arena.findings()
    assert (tag(leak.allocated), leak.bytes_per_step) == ("outputs", MIB)


def test_outputs_of_an_evaluation_with_gradients_on_keep_their_activations(arena):
    nn, outputs = torch.nn, []
    model = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 4))
    for _ in range(200):
        outputs.append(model(torch.ones(64, 16)))  # evaluation
    torch.cat(outputs)
    assert [tag(each.allocated) for each in arena.findings()] == ["evaluation"]


def test_kept_arrays_of_varying_sizes_are_a_leak(arena):
    kept = []
    for number in range(200):
        kept.append(np.ones(BLOCK + 1000 * (number % 37), np.uint8))  # varying
    assert [tag(each.allocated) for each in arena.findings()] == ["varying"]


def test_a_few_bytes_a_step_are_only_mentioned(arena):
    accuracy = []
    for _ in range(30):
        with arena.step():
            accuracy.append(np.array(0.5))  # metric
    assert arena.findings() == []
    assert [(tag(each.allocated), each.nbytes) for each in mentions(arena)] == [("metric", 240)]


def load_and_use():
    dataset = [block() for _ in range(200)]
    assert sum(each.max() for each in dataset) == 200
    return dataset


def load_and_only_count():
    return [np.ones(BLOCK, np.uint8) for _ in range(200)]


def run_one_deep_forward_pass_with_gradients_on():
    states = [torch.ones(BLOCK // 4, requires_grad=True)]
    for _ in range(80):
        states.append(states[-1].tanh().sigmoid().tanh())
    return states[-1]


def load_for_a_forked_worker():
    dataset = [block() for _ in range(200)]
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return dataset


def load_and_go_on_to_other_work():
    dataset = [block() for _ in range(200)]
    for _ in range(1000):
        np.ones(4)
    return dataset


def begin_to_fill_a_deque():
    recent = collections.deque(maxlen=1000)
    for _ in range(200):
        recent.append({"frame": block()})
    return recent


def fill_a_cache_that_evicts():
    cache = {}
    for key in range(600):
        cache[key] = block()
        cache.pop(key - 150, None)
    return cache


def collect_and_concatenate_each_epoch():
    for _ in range(3):
        assert np.concatenate([block() for _ in range(160)]).all()


def leave_cycles_to_the_collector():
    for _ in range(1200):
        node = [block()]
        node.append(node)


def sum_losses_for_one_backward_pass():
    weight, total = torch.ones(8, requires_grad=True), 0
    for _ in range(1000):
        total = total + (weight * weight).sum()
    total.backward()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "program",
    [
        load_and_use,
        load_and_only_count,
        run_one_deep_forward_pass_with_gradients_on,
        load_for_a_forked_worker,
        load_and_go_on_to_other_work,
        begin_to_fill_a_deque,
        fill_a_cache_that_evicts,
        collect_and_concatenate_each_epoch,
        leave_cycles_to_the_collector,
        sum_losses_for_one_backward_pass,
    ],
)
def test_growth_that_the_program_wants_is_no_finding(arena, program):
    held = program()
    assert arena.findings() == []
    del held
