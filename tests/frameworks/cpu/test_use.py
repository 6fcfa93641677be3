"""``use("torch")`` on a host arena, with the real PyTorch."""

import copy
import ctypes
import gc
import io
import os
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import arena_client as ac
from arena_core import _native
from arena_core.sizes import MIB
from tests.support.brokers import eventually
from tests.support.places import tag


def in_arena(arena, tensor):
    return arena.explain(tensor).verdict != "unknown"


def test_every_way_of_making_a_tensor_reaches_the_arena(open_host):
    arena, older, saved = open_host(poison=True), torch.ones(4), io.BytesIO()
    torch.save(older, saved)
    with arena.use("torch"):
        made = {
            "operator": older + 1,
            "list": torch.tensor([1.0, 2.0]),
            "deepcopy": copy.deepcopy(older),
            "load": torch.load(io.BytesIO(saved.getvalue())),
            "copy on write": torch._lazy_clone(older * 2).add_(1),
            "thread": ThreadPoolExecutor().submit(torch.ones, 4).result(),
        }
        assert [name for name, tensor in made.items() if not in_arena(arena, tensor)] == []
        assert made["copy on write"].tolist() == [3] * 4
        assert torch.empty(100).isnan().all() and torch.empty(0).data_ptr() == 0
        assert not in_arena(arena, older)
    assert not in_arena(arena, torch.ones(4))
    made.clear()
    assert arena.stats().live_blocks == 0


def test_a_resize_moves_a_tensor_to_whichever_allocator_serves(open_host):
    arena, tensor = open_host(), torch.arange(4.0)
    with arena.use("torch"):
        tensor.resize_(1000)
        assert arena.stats().live_bytes == 4096
    tensor.resize_(2000)
    assert arena.stats().live_bytes == 0 and tensor[:4].tolist() == [0, 1, 2, 3]


def test_blocks_nest_and_tensors_outlive_their_arena(open_host):
    outer, inner = open_host(), open_host()
    with outer.use("torch"):
        with inner.use("torch"):
            kept = torch.full((1000,), 7.0)
            assert in_arena(inner, kept)
            inner.close()
            assert (kept + 1).sum() == 8000 and outer.stats().allocations == 0
        assert in_arena(outer, kept * 2)
    assert kept.sum() == 7000


def test_an_arena_is_let_go_with_its_last_tensor(shared_broker):
    arena = shared_broker("host").connect()
    with arena.use("torch"):
        tensor = torch.ones(10)
    reference, arena = weakref.ref(arena._runtime), None
    gc.collect()
    assert reference() and tensor.sum() == 10
    del tensor
    eventually(lambda: gc.collect() >= 0 and reference() is None)


def test_a_refusal_is_pytorchs_own_error_and_the_process_carries_on(open_host):
    with pytest.raises(RuntimeError) as stock:
        torch.empty(1 << 60, dtype=torch.uint8)
    arena = open_host(quota="16MiB")
    with arena.use("torch"):
        first = torch.ones(10 * MIB, dtype=torch.uint8)
        with pytest.raises(RuntimeError, match=r"arena-broker: .*quota") as refused:
            first + 1
        assert refused.type is stock.type
        assert str(refused.value).startswith(str(stock.value).replace(str(1 << 60), str(10 * MIB)))
        del first, refused
        assert in_arena(arena, torch.ones(10 * MIB, dtype=torch.uint8))


def test_reserve_makes_room_for_tensors(open_host):
    arena = open_host()
    with arena.use("torch"):
        arena.reserve("32MiB")
        before = arena.stats()
        torch.empty(32 * MIB, dtype=torch.uint8)
        assert (arena.stats().rpcs, arena.stats().allocations) == (before.rpcs, 1)


def test_a_reclaiming_step_poisons_what_is_not_kept_and_explain_says_where(open_host):
    arena = open_host(debug=True)
    with arena.use("torch"):
        with arena.step(reclaim=True) as step:  # death
            stale = torch.ones(16, 16)  # stale
            kept = step.keep(stale * 2)
        unwritten = torch.empty(16)  # unwritten
        assert stale.isnan().all() and kept.sum() == 512
        told = [arena.explain(each) for each in (stale[3:, ::2], unwritten)]
    assert [(each.verdict, tag(each.allocated)) for each in told] == [
        ("reclaimed", "stale"),
        ("uninitialised", "unwritten"),
    ]
    assert tag(told[0].reclaimed) == "death"


def test_an_overrun_of_a_tensor_is_a_finding(open_host):
    arena = open_host(debug=True)
    with pytest.raises(ac.CorruptionError) as caught, arena.use("torch"), arena.step():
        tensor = torch.zeros(10)  # birth
        ctypes.memset(tensor.data_ptr(), 1, 41)
        del tensor
    (finding,) = caught.value.findings
    assert (finding.kind, finding.offset, tag(finding.allocated)) == ("overrun", 40, "birth")


def test_the_profiler_sees_the_same_allocations(open_host):
    def memory_events():
        with profile(profile_memory=True) as profiler:
            (torch.ones(1000) * 2).sum()
        events = profiler.profiler.kineto_results.events()
        return [each.nbytes() for each in events if each.name() == "[memory]"]

    stock = memory_events()
    with open_host().use("torch"):
        assert memory_events() == stock and {4000, -4000} <= set(stock)


def test_onednn_gives_the_same_bits_in_debug_mode(open_host):
    def convolve():
        torch.manual_seed(0)
        layer, images = torch.nn.Conv2d(8, 16, 3), torch.randn(4, 8, 32, 32)
        layer(images).square().sum().backward()
        return layer.weight.grad, images.to_mkldnn()

    stock, older = convolve()
    arena = open_host(debug=True)
    with arena.use("torch"):
        del older  # oneDNN frees it through the hook
        assert torch.equal(convolve()[0], stock)
    arena.check()


def test_a_forked_child_has_its_own_copy_and_shared_tensors_stay_shared(open_host):
    with open_host().use("torch"):
        private, shared = torch.zeros(10), torch.zeros(10).share_memory_()
        if not (child := os.fork()):
            try:
                shared += private.add_(torch.empty(MIB).narrow(0, 0, 10).fill_(1))
                del private
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert (private.sum(), shared.sum()) == (0, 10)


def test_a_finalizer_may_make_a_tensor_while_the_arena_grows(open_host):
    arena, made = open_host(quota="16MiB"), []

    class Garbage:
        def __del__(self):
            made.append(torch.ones(8 * MIB, dtype=torch.uint8))

    with arena.use("torch"):
        garbage = Garbage()
        garbage.cycle = (garbage, torch.ones(12 * MIB, dtype=torch.uint8))
        del garbage
        assert in_arena(arena, torch.ones(12 * MIB, dtype=torch.uint8))
    assert made[0].all()


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    library, folder = tmp_path_factory.mktemp("worker") / "worker.so", Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{folder}/include", f"-L{folder}/lib"]
    source = Path(__file__).with_name("worker.cpp")
    subprocess.run(["g++", *flags, source, "-lc10", "-o", library], check=True)

    def load(kind):
        loaded = kind(str(library))
        loaded.allocate_on_a_thread.restype = ctypes.c_void_p
        loaded.deallocate.argtypes = [ctypes.c_void_p]
        return loaded

    return load


def test_a_thread_with_no_python_grows_the_arena_within_its_quota(open_host, worker):
    arena, library = open_host(quota="16MiB"), worker(ctypes.CDLL)
    with arena.use("torch"):
        address = library.allocate_on_a_thread(10 * MIB)
        assert arena.stats().live_bytes == 10 * MIB
        assert library.allocate_on_a_thread(10 * MIB) is None
        library.deallocate(address)
    assert arena.stats().live_bytes == 0


def test_a_caller_that_holds_the_gil_does_not_deadlock_with_its_thread(open_host, worker):
    arena, library = open_host(debug=True), worker(ctypes.PyDLL)
    with arena.use("torch"):
        address = library.allocate_on_a_thread(10 * MIB)
        assert address and arena.stats().allocations == 0
        library.deallocate(address)
        eventually(lambda: arena.stats().reserved_bytes >= 10 * MIB)
        library.deallocate(library.allocate_on_a_thread(10 * MIB))
        assert arena.stats().allocations == 1


def test_an_unknown_pytorch_is_declined_with_a_reason(open_host):
    with pytest.raises(RuntimeError, match="libc10 has no"):
        _native.install_torch_cpu("libc.so.6", 0)
    with open_host().use("torch"), pytest.raises(RuntimeError, match="replaced it already"):
        _native.install_torch_cpu("libc10.so", 0)
