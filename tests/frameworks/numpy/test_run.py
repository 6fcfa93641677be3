import json
import os
import re
import tempfile
import textwrap
from pathlib import Path

import pytest

from arena_cli.main import main
from tests.support.brokers import eventually
from tests.support.programs import output, python, run


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@pytest.fixture
def joined(shared_broker):
    return ("--socket", shared_broker("host").socket)


@pytest.mark.parametrize("form", ["script", "module", "folder"])
def test_the_program_sees_what_python_would_show_it(script, tmp_path, form):
    text = """
        import atexit, sys, threading, time
        main = sys.modules["__main__"]
        print(__name__, __file__, sys.argv, sys.path[0], main.__dict__ is globals(), input())
        print(__spec__ and __spec__.name, __package__, "numpy" in sys.modules)
        atexit.register(print, "exit handler")
        def late():
            threading.main_thread().join()
            print("thread", sys.modules["__main__"] is main)
        threading.Thread(target=late).start()
    """
    script(text), script(text, "__main__.py")
    target = {"script": ["train.py"], "module": ["-m", "train"], "folder": [tmp_path]}[form]
    command = [*target, "--poison", "-m", "--", "-h"]
    done = run(*command, cwd=tmp_path, input="in")
    assert output(done) == output(python(*command, cwd=tmp_path, input="in"))
    assert "imported none of NumPy" in done.stderr


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("open('missing')", 1),
        ("def broken(:", 1),
        ("import sys; sys.stdout.close(); sys.stderr.close()", 0),
        ("raise KeyboardInterrupt", 130),
    ],
)
def test_the_exit_status_and_the_error_are_the_programs(script, text, status):
    done = run(path := script(text))
    assert done.returncode == status and "arena-broker run:" in done.stderr
    assert done.stderr.rpartition("arena-broker run:")[0] == python(path).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot open missing.py"),
        (["--quota=lots", "train.py"], "quota"),
        (["--device=tpu", "train.py"], "GPU's number or host"),
        (["--record=no/such/trace", "train.py"], "cannot write"),
        (["--findings", "train.py", "train.py"], "not a findings file"),
        (["--socket=/nonexistent/broker.sock", "train.py"], "/nonexistent/broker.sock"),
    ],
)
def test_bad_arguments_stop_it_before_the_program(script, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(script("raise SystemExit(0)").parent)
    monkeypatch.setattr("arena_cli.run.program.run", lambda *_: pytest.fail("it ran"))
    try:
        status = main(["run", *arguments])
    except SystemExit as stop:
        status = stop.code
    assert status in (1, 2) and cause in capsys.readouterr().err


def test_a_private_broker_serves_every_thread_and_then_goes(script):
    path = script("""
        import contextvars, glob, math, tempfile, numpy as np
        from concurrent.futures import ThreadPoolExecutor
        assert math.isnan(ThreadPoolExecutor().submit(np.empty, 100).result()[0])
        assert math.isnan(contextvars.Context().run(np.empty, 100)[0])
        assert np.isnan(np.empty(100, np.float16)).all()
        try:
            np.ones(32 << 20, np.uint8)
        except MemoryError:
            print(*glob.glob(tempfile.gettempdir() + "/arena-*"))
        kept = np.ones(10)
    """)
    short = Path(tempfile.mkdtemp(dir="/tmp"))  # a socket's path is limited
    done = run("--poison=wide", "--quota=16MiB", path, env=os.environ | {"TMPDIR": str(short)})
    assert output(done).startswith(str(short))
    assert re.search(r"host, on a private broker: .* poison fills", done.stderr)
    eventually(lambda: not any(short.iterdir()))
    short.rmdir()


def test_arenas_serve_until_the_process_ends(script, joined):
    path = script("""
        import math, numpy as np
        class Logger:
            def __del__(self, empty=np.empty, isnan=math.isnan):
                print("poisoned:", isnan(empty(100)[0]))
        logger = Logger()
        np.ones(1000)
    """)
    assert output(run("--debug", *joined, path)) == "poisoned: True\n"


def test_it_finds_the_running_broker(script, shared_broker):
    broker = shared_broker("host")
    path = script("import numpy; numpy.ones(10)")
    done = run(path, env=os.environ | {"ARENA_BROKER_SOCKET": str(broker.socket)})
    assert f"host, on {broker.socket}" in done.stderr


WORKERS = """
    import multiprocessing, os, sys, numpy as np
    table = np.arange(100_000.0)

    def work(number):
        private = table[number::7] * 2
        table[number::7] = -1
        return private.sum() + np.ones(1 << 20).sum()

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                print(pool.map(work, range(7)), table.sum(), flush=True)
        if not os.fork():
            table[:] = 0
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]), table.sum())
"""


def test_multiprocessing_gives_the_same_results(script, joined):
    done = run("--debug", *joined, path := script(WORKERS))
    assert output(done) == output(python(path))
    assert done.stderr.count(" allocations, highest peak") == 1
    assert "no final figures" not in done.stderr


def test_a_finding_fails_the_run_and_is_written_as_json(script, joined, tmp_path):
    path = script("""
        import os, numpy as np
        os.chdir("/")
        x = np.zeros(100)
        np.lib.stride_tricks.as_strided(x, (101,))[100] = 0.1
    """)
    done = run("--findings=found.json", "--record=trace.csv", *joined, path, cwd=tmp_path)
    assert done.returncode == 3 and done.stderr.count("overrun:") == 1
    document = json.loads((tmp_path / "found.json").read_text())
    [finding] = document["findings"]
    assert (document["version"], finding["kind"], finding["offset"]) == (1, "overrun", 800)
    assert finding["allocated"] == [{"file": str(path), "line": 4, "function": "<module>"}]
    assert "overrun" in (tmp_path / "trace.csv").read_text()


LEAKY_TRAINING = """
    import numpy as np, torch
    from torch.utils.data import DataLoader

    rows = np.arange(120, dtype=np.float32).reshape(60, 2)
    class Rows:
        def __len__(self): return len(rows)
        def __getitem__(self, index): return rows[index] + np.ones(2, np.float32)

    def main():
        weight, history = torch.ones(2, requires_grad=True), []
        optimizer = torch.optim.SGD([weight], lr=1.0)
        for batch in DataLoader(Rows(), 2, num_workers=2, multiprocessing_context="fork"):
            optimizer.zero_grad()
            (weight * batch).sum().backward()
            optimizer.step()
            history.append(np.ones(1000))
        print(weight.tolist())

    main()
"""


def test_optimizer_steps_count_and_a_leak_fails_the_run(script, joined):
    done = run("--debug", *joined, script(LEAKY_TRAINING))
    assert done.stdout == "[-3599.0, -3659.0]\n" and done.returncode == 3, done.stderr
    assert "30 steps" in done.stderr and done.stderr.count("history.append") == 1
    assert "not hooked" not in done.stderr


def test_a_gpu_broker_does_not_serve_the_host_and_says_so(script, shared_broker, cuda_env):
    done = run("--socket", shared_broker("cuda-fd").socket, script("import torch"), env=cuda_env)
    assert "PyTorch is not hooked: this run serves only cuda:0" in done.stderr
    assert "NumPy is not hooked: this run serves only cuda:0" in done.stderr
    assert done.returncode == 0
