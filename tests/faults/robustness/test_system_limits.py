"""Jobs fit under a cluster's `ulimit`, and a limit that is reached is refused by name."""

import contextlib
import resource
import socket

import numpy as np
import pytest

import arena_client as ac
from arena_core.sizes import GIB, MIB
from tests.support import programs
from tests.support.brokers import Broker, eventually
from tests.support.processes import descriptors, segment_files

# The broker's segments are files with no pages, and its machine seems to have room for them. The
# client's limit, growth and mappings, and the broker's descriptors, are all real.
_HOLLOW = """
import mmap, os, resource
from arena_core.devices.host import pages
resource.setrlimit(resource.RLIMIT_NOFILE, ({files}, {files}))
os.posix_fallocate = lambda fd, at, size: os.ftruncate(fd, at + size)
pages.system_memory = lambda: (1 << 40, 1 << 40)
pages._POPULATE_BYTES, mmap.MAP_POPULATE = 1 << 40, 0
"""


@pytest.fixture
def hollow(tmp_path, cleanup, monkeypatch):
    """Start a broker with a limit on open files. Its clients must touch no memory."""

    def start(files, *flags):
        (tmp_path / "sitecustomize.py").write_text(_HOLLOW.format(files=files))
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path))
            return cleanup.enter_context(Broker(*flags))

    monkeypatch.setattr("mmap.MAP_POPULATE", 0)
    monkeypatch.setattr("arena_core.devices.host.pages._POPULATE_BYTES", 1 << 40)
    return start


@pytest.mark.parametrize(("mode", "jobs"), [("lease", 4), ("rpc", 1)])
def test_80_gib_fits_under_1024_open_files(hollow, cleanup, mode, jobs):
    broker, piece = hollow(1024, "--capacity=88GiB"), 16 * MIB if mode == "lease" else 128 * MIB
    arenas = [cleanup.enter_context(broker.connect(mode=mode)) for _ in range(jobs)]
    arenas[0].alloc(piece)
    assert [path.stat().st_blocks for path in segment_files(broker.process.pid)] == [0]
    kept = [arenas[number % jobs].alloc(piece) for number in range(80 * GIB // piece)]
    status = broker.status()
    assert sum(each.nbytes for each in kept) == 80 * GIB <= status.reserved_bytes < 86 * GIB
    assert len(descriptors(broker.process.pid)) < 1024 * (0.5 if jobs == 1 else 0.9)


def test_a_broker_that_runs_out_of_descriptors_says_so_and_serves_those_it_has(hollow, cleanup):
    broker, arenas = hollow(100), []
    with pytest.raises(ac.ArenaError, match=r"another arena; raise its limit of 100 open files"):
        while True:
            arenas.append(
                cleanup.enter_context(broker.connect(mode=("lease", "rpc")[len(arenas) % 2]))
            )
    leased, remote = arenas[:2]
    assert remote.from_array(np.arange(3)).read().tolist() == [0, 1, 2]
    kept = []
    with pytest.raises(ac.ArenaError, match=r"another segment; raise its limit of 100 open files"):
        while True:
            kept.append(leased.alloc("16MiB"))
    assert len(kept) > 3
    with leased.use("numpy"):  # private pages have no descriptor
        arrays = [np.empty(4 * MIB, np.uint8) for _ in range(256)]
    assert leased.stats().live_bytes == len(kept) * 16 * MIB + len(arrays) * 4 * MIB
    assert len(broker.status().clients) == len(arenas)

    # Connections to gRPC cannot be refused, and take every descriptor that is left.
    with contextlib.ExitStack() as hoard:
        for _ in range(40):
            hoard.enter_context(socket.socket(socket.AF_UNIX)).connect(str(broker.socket))
        eventually(lambda: len(descriptors(broker.process.pid)) == 100)
        with pytest.raises(ac.ArenaError, match="another connection; raise its limit of 100"):
            broker.connect()
        assert remote.stats().allocations == 1
    kept.clear()
    del arrays
    for arena in arenas[-2:]:
        arena.close()
    leased.trim()
    eventually(lambda: len(descriptors(broker.process.pid)) < 62)
    broker.connect().close()
    assert "Traceback" not in broker.log


_LIMIT_ADDRESSES = """
    import resource
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (512 << 20),) * 2)
"""


def test_a_small_job_fits_under_a_limit_on_addresses_and_a_large_one_is_told_why(job):
    job.run("connect(mode='rpc').zeros(4).read(), connect().zeros(4).read(); gc.collect()")
    job.run(_LIMIT_ADDRESSES)
    for mode in ("rpc", "lease"):
        job.run(f"arena = connect(mode={mode!r}); kept = arena.from_array(np.arange(3))")
        assert job.run("len([arena.alloc('1MiB') for _ in range(20)])") == 20
    job.run("with arena.use('numpy'): ones = np.ones(10)")
    job.run("import mmap; from arena_core.linux import addresses_left")
    job.run("taken = mmap.mmap(-1, addresses_left() - (48 << 20))")
    with pytest.raises(ac.OutOfMemoryError, match="its `ulimit -v` leaves it"):
        job.run("arena.alloc('200MiB')")
    assert job.run("kept.read().tolist(), ones.sum()") == ([0, 1, 2], 10)
    assert job.run("arena.stats().reserved_bytes") < 32 * MIB


def test_run_starts_its_own_broker_under_a_limit_on_addresses(tmp_path):
    (script := tmp_path / "one.py").write_text("import numpy as np\nprint(np.ones(10).sum())\n")

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (3 * GIB,) * 2)

    assert programs.output(programs.run(script, preexec_fn=limit)) == "10.0\n"


def test_a_client_with_few_descriptors_is_told_so_wherever_it_runs_out(job):
    outcomes = job.run("""
        import resource
        limits, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), []
        connect().zeros(4)
        for mode in ("lease", "rpc"):
            for spare in range(20):
                gc.collect()
                while any(each.name == "arena-listener" for each in threading.enumerate()):
                    time.sleep(0.01)
                os.close(lowest := os.dup(0))
                resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + spare, limits[1]))
                try:
                    with connect(mode=mode) as arena:
                        outcomes.append(str(arena.zeros(1).read()))
                except (ac.ArenaError, OSError) as error:
                    outcomes.append(str(error))
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        outcomes
    """)
    assert outcomes[19] == outcomes[39] == "[0.]" != outcomes[0]
    assert "Traceback" not in job.stderr
    named = ("[0.]", "ulimit -n", "Too many open files")
    assert [each for each in outcomes if not any(words in each for words in named)] == []
