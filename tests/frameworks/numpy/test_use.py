"""A hook that cannot apply says why."""

import pytest

import arena_client as ac


@pytest.mark.parametrize("name", ["jax", "NumPy", "", None, ["numpy"]])
def test_an_unknown_framework(open_host, name):
    with pytest.raises(ValueError, match="'numpy', 'cupy' or 'torch'"):
        open_host().use(name)


@pytest.mark.parametrize("name", ["numpy", "cupy", "torch"])
def test_rpc_mode_and_a_closed_arena(open_host, name):
    with pytest.raises(ac.ArenaError, match="lease mode"):
        open_host(mode="rpc").use(name)
    arena = open_host()
    arena.close()
    with pytest.raises(ac.ArenaError, match="closed"):
        arena.use(name)


def test_the_wrong_device(open_host, shared_broker):
    with pytest.raises(ac.ArenaError, match="this arena is on the host"):
        open_host().use("cupy")
    with shared_broker("cuda-fd").connect() as arena, pytest.raises(ac.ArenaError, match="cuda:0"):
        arena.use("numpy")


def test_a_cpu_only_pytorch(shared_broker, monkeypatch):
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: False)
    with (
        shared_broker("cuda-fd").connect() as arena,
        pytest.raises(ac.ArenaError, match="built without CUDA"),
        arena.use("torch"),
    ):
        pass


def test_a_pytorch_that_has_started_cuda(shared_broker, monkeypatch):
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    with (
        shared_broker("cuda-fd").connect() as arena,
        pytest.raises(ac.ArenaError, match="started CUDA already"),
        arena.use("torch"),
    ):
        pass


def test_use_without_with(open_host):
    with pytest.warns(RuntimeWarning, match="needs a with statement"):
        open_host().use("numpy")
