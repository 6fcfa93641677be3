"""Ordinary PyTorch programs. Each passes with PyTorch's own allocator, and must under `run`."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import SkipTest

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.frameworks.cuda.machine import current_mode
from tests.frameworks.cuda.tensors import GIB, MIB, data, holds, net, raw, step, warm_up

_TOO_MUCH = 1 << 40


def _runs_out_of_memory(function):
    try:
        function()
    except torch.OutOfMemoryError:
        return True
    return False


# ---- Training


def mlp():
    model, scaler = net(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        with torch.autocast("cuda"):
            loss = model(torch.randn(64, 256, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
    assert torch.cuda.memory_allocated() >= sum(each.nbytes for each in model.parameters())


def gpt2():
    try:
        from transformers import GPT2Config, GPT2LMHeadModel
    except ImportError as error:
        raise SkipTest("transformers is not installed") from error
    config = GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=2048)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(12):
        tokens = torch.randint(config.vocab_size, (4, 128)).cuda()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    assert torch.cuda.memory_allocated() >= 3 * sum(each.nbytes for each in model.parameters())


def dataloader():
    model, rows = net(), TensorDataset(torch.arange(64.0)[:, None].expand(64, 256))
    for _ in range(2):
        for index, (batch,) in enumerate(DataLoader(rows, 8, num_workers=2, pin_memory=True)):
            batch = batch.cuda(non_blocking=True)
            model(batch).sum().backward()
            assert holds(batch[0], 8 * index)


def cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3)).cuda()
    model(torch.randn(2, 3, 32, 32).cuda()).sum().backward()
    assert torch.backends.cudnn.benchmark


# ---- Streams, threads and devices


def record_stream():
    side, results = torch.cuda.Stream(), []
    for value in range(50):
        x = data(value)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            results.append(x[16:].clone())
        x[16:].record_stream(side)
        del x
        data(-1)
    torch.cuda.synchronize()
    assert all(holds(result, value) for value, result in enumerate(results))


def stream_sanitizer():
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()  # it raises if two streams race for an address
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            torch.ones(1000, device="cuda").add_(1)
        torch.cuda.empty_cache()


def threads():
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = net()
            for size in range(1, 12):
                model(torch.randn(200 * size, 256, device="cuda")).sum().backward()
                assert holds(data(index), index)
                if size % 4 == index:
                    torch.cuda.empty_cache()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def two_devices():
    y = data(3).to("cuda:1")
    assert holds(y, 3)
    model = net().to("cuda:1")
    model(torch.randn(8, 256).cuda().requires_grad_().to("cuda:1")).sum().backward()
    with torch.cuda.device(1):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            z = y.clone()
        graph.replay()
        assert holds(z, 3)


# ---- Graphs


def graph():
    x, graph = data(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.clone().clone().clone()
    others = [data(7) for _ in range(50)]
    for value in (2, 3):
        x.copy_(data(value))
        graph.replay()
        assert holds(y, value)
    assert all(holds(other, 7) for other in others)


def graph_side_stream_and_shared_pool():
    x, side = data(1), torch.cuda.Stream()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        scratch = x.clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = scratch.clone()
        scratch.record_stream(side)
        del scratch
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(second, pool=first.pool()):
        z = y.clone().clone()
    x.copy_(data(5))
    first.replay()
    second.replay()
    assert holds(z, 5)
    del first, second
    assert holds(z, 5)


def graph_training_step():
    model, batch, graph = net(), torch.randn(64, 256).cuda(), torch.cuda.CUDAGraph()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    warm_up(lambda: step(model, optimizer, batch))
    with torch.cuda.graph(graph):
        step(model, optimizer, batch)
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()


def graph_random():
    x, graph = data(1), torch.cuda.CUDAGraph()
    nn.functional.dropout(x)
    with torch.cuda.graph(graph):
        nn.functional.dropout(x)
    graph.replay()
    assert holds(x, 1)


def graph_larger_than_warmup():
    x, graph = data(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        end = torch.empty(75 * MIB, device="cuda")[-len(x) :].copy_(x)
    graph.replay()
    assert holds(end, 1)


def graph_after_a_past_peak():
    raw(GIB)
    x, graph = data(1), torch.cuda.CUDAGraph()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):
        y = x.clone()
    graph.replay()
    assert holds(y, 1)
    assert torch.cuda.memory_reserved() - before <= 64 * MIB


def graph_released():
    for _ in range(5):
        raw(100 * MIB)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = raw(100 * MIB).fill_(1)
        graph.replay()
        del graph, output
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 100 * MIB


# ---- Running out of memory


def oom_and_recovery():
    size, kept = torch.cuda.mem_get_info()[1] // 16, []
    while not _runs_out_of_memory(lambda: kept.append(raw(size))):
        pass
    count = len(kept)
    kept.clear()
    raw(count * size)
    assert count > 0 and torch.cuda.memory_stats()["num_ooms"] == 1
    return count


def oom_in_backward():
    class Hungry(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: raw(_TOO_MUCH))

    assert _runs_out_of_memory(Hungry.apply(data(1).requires_grad_()).sum().backward)
    mlp()


def oom_observer():
    seen = []
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append(facts))
    assert _runs_out_of_memory(lambda: raw(_TOO_MUCH))
    assert len(seen) == 1


def memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.1)
    assert _runs_out_of_memory(lambda: raw(torch.cuda.mem_get_info()[1] // 4))


# ---- Looking at memory


def statistics():
    kept = raw(1000)
    raw(30 * MIB)
    figures = torch.cuda.memory_stats()
    assert kept.nbytes <= figures["requested_bytes.all.current"] <= torch.cuda.memory_allocated()
    assert figures["allocated_bytes.all.allocated"] >= 30 * MIB + kept.nbytes
    assert figures["allocation.all.peak"] == figures["allocation.all.allocated"] == 2
    assert figures["num_device_alloc"] > 0
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated()
    assert "Allocated memory" in torch.cuda.memory_summary()


def statistics_polled_by_a_thread():
    stop = threading.Event()

    def poll():
        while not stop.wait(0.0005):
            torch.cuda.memory_stats_as_nested_dict()

    raw(1)
    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            kept = [raw(20 * MIB) for _ in range(20)]
        finally:
            stop.set()
    polling.result()
    assert torch.cuda.memory_allocated() >= sum(each.nbytes for each in kept)


def accelerator_api():
    x = raw(1000)
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free <= total
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    x.record_stream(torch.Stream("cuda"))


def snapshot():
    torch.cuda.memory._record_memory_history(stacks="python")
    x = raw(MIB)
    taken = torch.cuda.memory._snapshot()
    torch.cuda.memory._dump_snapshot(os.devnull)
    assert taken["segments"] and torch.cuda.memory_snapshot()
    assert x.data_ptr() in [event.get("addr") for event in taken["device_traces"][0]]


def profiler_memory():
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        x = raw(8 * MIB)
    assert sum(event.self_device_memory_usage for event in profile.function_events) >= x.nbytes


def sees_poison():
    """Only --poison and --debug change what fresh memory holds."""
    data(1, 5 * MIB)
    fresh = torch.empty(5 * MIB, device="cuda").cpu()
    if current_mode() in ("poison", "debug"):
        assert fresh.isnan().all()
    else:
        assert not fresh.isnan().any()


# ---- Storage


def raw_allocations():
    for size in (100, 0):
        addresses = [torch.cuda.caching_allocator_alloc(size) for _ in range(2)]
        assert not size or len(set(addresses)) == 2
        for address in addresses:
            torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == 0


def storage_resize_save_load():
    x, file = data(1), io.BytesIO()
    for nbytes in (0, x.nbytes):
        x.untyped_storage().resize_(nbytes)
    torch.save(x.copy_(data(2)), file)
    file.seek(0)
    assert holds(torch.load(file), 2)


def lazy_clone():
    x = data(1)
    y = x._lazy_clone()
    y[:1].copy_(x[:1])
    assert holds(y, 1)
