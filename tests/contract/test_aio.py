"""The asyncio client."""

import asyncio
import copy
import sys
import threading
import types

import numpy as np
import pytest

import arena_client as ac
from tests.support.rig import KIB, POISON, on_cuda, on_host


@pytest.fixture
async def aio(broker, mode, driver_controls):
    async with await ac.aio.connect(broker.socket, mode=mode, poison=True, timeout=60) as arena:
        yield arena


async def test_a_training_step(aio, rig):
    weights = await aio.from_array(np.arange(4, dtype="float32"))
    await aio.mark_step_boundary()
    async with aio.step() as step:
        activation, loss = await aio.empty(4), step.keep(await aio.zeros(4))
        await activation.copy_from(weights)
        await activation.view(0, 1).fill(9)
        await loss.write(activation)
        cached = rig.view(activation)
    assert (await loss.read()).tolist() == [9, 1, 2, 3]
    assert cached.words() == {POISON}
    with pytest.raises(ac.UseAfterFreeError, match="the end of step 0"):
        await activation.read()
    await loss.pin()
    await aio.reset()
    await loss.free()
    await loss.unpin()
    stats = await aio.stats()
    assert (weights.alive, loss.alive, stats.step, stats.live_blocks) == (True, False, 2, 1)


async def test_the_loop_runs_while_a_read_waits(aio, rig):
    stream = aio.new_stream()
    x = await aio.zeros(KIB, stream=stream)
    waiting = threading.Event()
    aio.register_host_access_sync(waiting.set)
    with rig.stalled(stream):
        rig.write(stream, x, 7.0)
        reading = asyncio.create_task(x.read())
        await asyncio.to_thread(waiting.wait, 60)
        assert not reading.done()
    assert set((await reading).tolist()) == {7}


async def test_tasks_interleave_scopes_of_their_own(aio):
    events = [asyncio.Event() for _ in range(2)]

    async def early():
        async with aio.scope():
            x = await aio.alloc(1)
            await events[0].wait()
        events[1].set()
        return x

    async def late():
        async with aio.scope():
            x = await aio.alloc(1)
            events[0].set()
            await events[1].wait()
            assert x.alive
        return x

    assert [x.alive for x in await asyncio.gather(early(), late())] == [False, False]


async def test_the_blocking_client_has_a_scope_for_each_task_too(arena):
    async def child():
        with arena.scope():
            inner = arena.alloc(1)
            await asyncio.sleep(0)
        return inner, arena.alloc(1)

    with arena.scope():
        ours = arena.alloc(1)
        inner, loose = await asyncio.create_task(child())
        assert ours.alive
    assert (ours.alive, inner.alive, loose.alive) == (False, False, True)


async def test_a_call_is_in_the_scope_where_it_was_written_whichever_task_awaits_it(aio):
    async with aio.step():
        held = await asyncio.gather(aio.alloc(1), asyncio.wait_for(aio.zeros(1), 60))
    assert [each.alive for each in held] == [False, False]


@pytest.mark.parametrize("context", ["step", "capture"])
@pytest.mark.parametrize("turns", [1, 2, 50])
async def test_a_cancelled_task_leaves_nothing_open(aio, context, turns):
    async def work():
        async with getattr(aio, context)():
            await asyncio.Event().wait()

    task = asyncio.create_task(work())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    stats = await aio.stats()
    assert (stats.step, stats.capturing) == (context == "step", False)


async def test_a_capture(aio):
    await aio.reserve("1MiB")
    async with aio.capture() as graph:
        x = await aio.empty(4)
        with pytest.raises(ac.CaptureError):
            await x.read()
    await aio.reset()
    assert x.alive
    await graph.release()
    await aio.reset()
    assert not x.alive


@on_cuda
async def test_a_gpu_array_is_copied_after_the_callers_current_stream(aio, rig, monkeypatch):
    source, producer = await aio.zeros(KIB), aio.blocking.new_stream()
    await aio.stream.synchronize()
    loop_thread, default = threading.current_thread(), aio.blocking.new_stream()

    class Tensor:
        """As much of a PyTorch tensor on a GPU as the arena looks at."""

        layout, is_meta, is_cuda, dtype, shape = None, False, True, "float32", (KIB,)
        device = types.SimpleNamespace(index=0)
        detach = resolve_conj = resolve_neg = contiguous = lambda self: self

        def data_ptr(self):
            return source.ptr

    def current_stream(device):
        return producer if threading.current_thread() is loop_thread else default

    cuda = types.SimpleNamespace(current_stream=current_stream)
    torch = types.SimpleNamespace(Tensor=Tensor, strided=None, cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    rig.slow_write(producer, source, 7.0)
    copied = await aio.from_array(Tensor())
    assert set((await copied.read()).tolist()) == {7}


@on_host
async def test_a_storage_gives_raw_views_and_no_copies(aio):
    x = await aio.zeros(4)
    assert {raw.ctypes.data for raw in (x.numpy(), np.asarray(x), np.from_dlpack(x))} == {x.ptr}
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.copy(x)
