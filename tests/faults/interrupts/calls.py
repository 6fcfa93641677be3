"""Uses of every public call. Each gets an arena, in which the buffer "w" is published."""

import numpy as np

import arena_client as ac
from arena_cli.traces import Recorder

DATA = np.arange(1000, dtype="int32")
CALLS = {}


def call(*needs):
    """Register a use. It may need a ``lease``, the ``host`` or ``debug`` mode."""

    def register(function):
        CALLS[function.__name__] = function, set(needs)
        return function

    return register


@call()
def growth(arena):
    arena.alloc("4MiB").free()
    arena.empty((1 << 20, 2), "int32")
    arena.trim()
    arena.reserve("4MiB")
    arena.stats()


@call()
def steps(arena):
    with arena.step() as step:
        with arena.scope("inner") as inner:
            kept = inner.keep(arena.zeros(9, "int32"))
            DATA + DATA  # the next point is the start of __exit__
        step.keep(kept)
    with arena.scope() as early:
        early.close()
    arena.mark_step_boundary()
    arena.reset()


@call()
def failing_step(arena):
    try:
        with arena.step():
            arena.alloc(9)
            raise LookupError
    except LookupError:
        pass


@call()
def copies(arena):
    x, y = arena.from_array(DATA), arena.empty(1000, "int32")
    y.fill(1)
    y.copy_from(x)
    y.view(5, 5).write(DATA[:5])
    y.read()
    ac.require_live(x, y)


@call()
def lifetimes(arena):
    x = arena.alloc(9)
    with x.pin():
        x.free()
    y = arena.alloc(9)
    y.persist()
    y.record_stream(arena.stream)


@call("host")
def views(arena):
    x = arena.from_array(DATA)
    return x.numpy()[0], np.asarray(x)[0], np.from_dlpack(x)[0]


@call("host")
def streams(arena):
    stream = arena.new_stream()
    x = arena.zeros(9, stream=stream)
    stream.launch(x.numpy().fill, 1)
    x.read()
    stream.synchronize()


@call()
def sync_hooks(arena):
    unregister = arena.register_host_access_sync(int)
    arena.zeros(9).read()
    unregister()


@call()
def capture(arena):
    with arena.capture() as graph:
        pass
    graph.release()


@call()
def publish(arena):
    arena.publish("new", {"a": DATA, "b": {"c": arena.zeros(9)}})
    arena.unpublish("new")


@call()
def attach(arena):
    arena.attach("w")["w"].read()
    arena.trim()


@call()
def refresh(arena):
    buffer = arena.attach("w", timeout=60)
    arena.publish("w", {"w": DATA})
    buffer.refresh()
    try:
        buffer.refresh(timeout=0.001)
    except TimeoutError:
        buffer.clear()


@call("lease")
def pause(arena):
    arena.pause(discard=[arena.alloc(9)])
    arena.resume()


@call("lease")
def paused(arena):
    with arena.paused():
        DATA + DATA


@call("lease")
def turn(arena):
    with arena.turn("16MiB"):
        arena.alloc("4MiB")
    with arena.turn(), arena.paused():
        DATA + DATA


@call("lease", "host")
def use_numpy(arena):
    with arena.use("numpy"):
        np.empty(1 << 20)
        DATA + DATA


@call("lease", "host")
def use_torch(arena):
    import torch

    with arena.use("torch"):
        torch.empty(1 << 20)
    buffer, module = arena.attach("w"), torch.nn.Module()
    module.register_buffer("w", torch.zeros(1000, dtype=torch.int32))
    buffer.load_into(module)
    buffer.torch()
    arena.alloc(9).torch()


@call("debug")
def debug(arena):
    x = arena.zeros(9)
    x.free()
    arena.check()
    arena.explain(x)
    arena.findings()


@call("lease")
def record(arena):
    with Recorder(arena, f"{arena.address}.trace"), arena.step():
        arena.alloc(9)


@call()
def connect(arena):
    with ac.connect(arena.address, mode=arena.mode, timeout=60) as other:
        other.alloc(9)
        other.attach("w")


@call("host")
def close_under_a_view(arena):
    other = ac.connect(arena.address, mode=arena.mode, timeout=60)
    view = other.zeros(9).numpy()
    other.close()
    del view


@call("lease", "host")
def spawn(arena):
    with ac.spawn("host", "16MiB", timeout=60):
        pass
