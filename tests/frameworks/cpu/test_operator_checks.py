"""Debug mode's checks of PyTorch's operators, on the CPU."""

import copy
import gc
import json
import pickle
import sys
import textwrap
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from arena_client.arena import runtime_of
from arena_client.frameworks.torch import checks
from tests.frameworks.cuda.bad_reads import BUGS, CORRECT, half_written
from tests.support.places import tag
from tests.support.programs import run


@pytest.fixture
def arena(open_host):
    failures = checks.install().failures
    yield open_host(debug=True)
    assert checks.install().failures == failures


def bad_reads(arena):
    return [(each.kind, tag(each.allocated), tag(each.used)) for each in arena.findings()]


@pytest.mark.parametrize("name", BUGS)
def test_a_read_of_unwritten_memory_names_both_lines(arena, name):
    with arena.use("torch"):
        BUGS[name]("cpu")
    assert bad_reads(arena) == [("uninitialised-read", "allocated", "used")]


@pytest.mark.parametrize("name", CORRECT)
def test_unwritten_memory_that_affects_nothing_is_no_finding(arena, name):
    with arena.use("torch"):
        CORRECT[name]("cpu")
    assert bad_reads(arena) == []


def test_tensors_in_pytorchs_own_memory_are_checked_too(arena):
    log = runtime_of(arena).log
    was_checked = checks.install().start(log)
    half_written("cpu").sum().item()  # used
    checks.install().stop(log, was_checked)
    assert bad_reads(arena) == [("uninitialised-read", "allocated", "used")]
    assert arena.stats().peak_live_bytes == 0


def test_nothing_is_checked_after_use_or_without_debug(arena, open_host):
    with arena.use("torch"):
        buffer = half_written("cpu")
    buffer.sum().item()
    with (plain := open_host(poison=True)).use("torch"):
        half_written("cpu").sum().item()
    assert arena.findings() == plain.findings() == []


def test_a_result_that_nothing_looks_at_is_reported_within_two_steps(arena):
    with arena.use("torch"):
        result = BUGS["result_never_looked_at"]("cpu")
        checks.install().end_step()
        checks.install().end_step()
        assert len(arena.findings()) == 1 and result is not None


def test_a_tensor_that_a_step_reclaimed(arena):
    with arena.use("torch"):
        with arena.step(reclaim=True):
            stale = torch.ones(64, dtype=torch.int16)  # allocated
        torch.zeros_like(stale)
        assert bad_reads(arena) == []
        stale[8:].sum()  # used
    assert bad_reads(arena) == [("use-after-free", "allocated", "used")]


def test_a_view_of_memory_that_a_resize_freed(arena):
    with arena.use("torch"):
        owner = torch.ones(64)  # allocated
        stale = torch.from_numpy(np.from_dlpack(owner))
        owner.resize_(1024)  # freed
        stale.clone()  # used
    assert bad_reads(arena) == [("use-after-free", "allocated", "used")]
    assert tag(arena.findings()[0].reclaimed) == "freed"


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("row", "offset"), [(3, None), (4, 4 * 4 * 3)])
def test_a_sparse_index_that_leads_past_a_dense_tensor(arena, row, offset):
    with arena.use("torch"):
        update = torch.sparse_coo_tensor([[0, row], [2, 0]], [1.0, 2.0], (4, 3))
        table = torch.zeros(4, 3)  # allocated
        table += update  # used
    assert bad_reads(arena) == [("overrun", "allocated", "used")] * bool(offset)
    assert [each.offset for each in arena.findings()] == [offset] * bool(offset)


class Labelled(torch.Tensor):
    pass


def gradient(function, x):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


def attention(x):
    with torch.no_grad():
        return nn.TransformerEncoderLayer(24, 2, 32, batch_first=True).eval()(x[None])


def counted(x):
    with FlopCounterMode(display=False) as counter:
        return (x @ x + 1) * counter.get_total_flops()


def with_fake_tensors(x):
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x) * 2 + torch.empty(24)
    return x.sum() * fake.numel()


def in_a_worker(x):
    loader = torch.utils.data.DataLoader(x, 8, num_workers=1, multiprocessing_context="fork")
    return torch.cat(list(loader))


# The first four take other paths, and give other bits, under a TorchDispatchMode.
UNCHANGED = {
    "svdvals": torch.linalg.svdvals,
    "eigvalsh": torch.linalg.eigvalsh,
    "prod": lambda x: gradient(lambda x: x.prod(0), x),
    "cumprod": lambda x: gradient(lambda x: x.cumprod(0), x),
    "numbers": lambda x: (2 - x.half() * 1e-3) // 0.1 + (x.int() * 3) % 2,
    "conjugates": lambda x: torch.linalg.solve((z := torch.complex(x, x.T)).mH, z.conj() * 2j),
    "sparse": lambda x: (x.relu().to_sparse() * 2) @ x,
    "fast path": attention,
    "checkpoint": lambda x: gradient(lambda x: checkpoint(torch.sin, x, use_reentrant=False), x),
    "functorch": torch.func.vmap(torch.func.grad(lambda row: (row * 2).sin().sum())),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "subclass": lambda x: (Labelled(24, 24).copy_(x) + Labelled([1.0]) * 2).as_subclass(Labelled),
    "pickle": lambda x: pickle.loads(pickle.dumps(copy.deepcopy(nn.Parameter(x)))),
    "trace": lambda x: torch.jit.trace(lambda x: x.new_empty(24).fill_(2) * x * 3, x)(x),
    "mode": counted,
    "fake": with_fake_tensors,
    "worker": in_a_worker,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNCHANGED)
def test_results_keep_their_bits(arena, name):
    def result():
        torch.manual_seed(0)
        return UNCHANGED[name](torch.randn(24, 24))

    with arena.use("torch"):
        checked = result()
    expected = result()
    assert type(checked) is type(expected) and checked.dtype == expected.dtype
    assert torch.equal(checked, expected)
    assert bad_reads(arena) == []


def test_errors_keep_their_types(arena):
    with arena.use("torch"):
        with pytest.raises(torch.linalg.LinAlgError):
            torch.linalg.cholesky(-torch.eye(2))
        with pytest.raises(IndexError):
            torch.ones(2).sum(3)


def test_torch_compile_still_compiles_one_whole_graph(arena):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def doubled(x):
        return x.new_empty(16, 8).copy_(x) * 2  # used

    with arena.use("torch"):
        for _ in range(3):
            assert doubled(torch.ones(16, 8)).sum().item() == 256
        assert len(graphs) == 1 and bad_reads(arena) == []
        doubled(half_written("cpu")).sum().item()
    assert [kind for kind, _, _ in bad_reads(arena)] == ["uninitialised-read"]


def test_the_checks_keep_nothing_from_past_steps(arena):
    def steps(count):
        for _ in range(count):
            (half_written("cpu") * 2)[:8].sum().item()
        gc.collect()
        sys._clear_type_cache()  # it keeps up to 4,096 of the names that PyTorch looks up
        return tracemalloc.get_traced_memory()[0]

    with arena.use("torch"):
        steps(20)
        tracemalloc.start()
        try:
            sizes = [steps(100) for _ in range(4)]
        finally:
            tracemalloc.stop()
    # A table may be resized once, but what is kept for each step shows in every stretch.
    assert min(np.diff(sizes)) < 8 * 100 and arena.stats().live_blocks == 0


def test_run_names_bad_reads_in_the_program_and_in_its_forked_worker(tmp_path, shared_broker):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        def collate(rows):
            ids = torch.empty(4, dtype=torch.long)
            return ids.max().item()
        bias = torch.empty(8)
        (torch.ones(8) + bias).sum().item()
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate,
                                         multiprocessing_context="fork"))
        """)
    )
    socket = shared_broker("host").socket
    done = run("--findings=found.json", "--socket", socket, "train.py", cwd=tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())["findings"]
    lines = sorted((each["allocated"][0]["line"], each["used"][0]["line"]) for each in found)
    assert done.returncode == 3 and lines == [(4, 5), (6, 7)], done.stderr
