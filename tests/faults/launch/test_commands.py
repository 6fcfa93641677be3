"""``run`` takes any command, and follows the Python processes under it."""

import json
import re
import signal
import subprocess
import sys
import venv

from tests.support.programs import output

WORKERS = """
    import multiprocessing, subprocess, sys, numpy as np
    from bugs import overrun

    def forked(): overrun(np.zeros(1))
    def spawned(): overrun(np.zeros(2))

    if __name__ == "__main__":
        np.empty(500)
        for method, work in (("fork", forked), ("spawn", spawned)):
            worker = multiprocessing.get_context(method).Process(target=work, name=work.__name__)
            worker.start()
            worker.join()
"""


def test_every_python_under_a_shell_script_is_in_one_run(project):
    project.write("workers.py", WORKERS)
    project.write("mine/sitecustomize.py", "import builtins; builtins.SITE = 'customised'")
    venv.create(project.folder / "bare")
    project.write(
        "job.sh",
        """
        set -e
        python workers.py
        python -c 'from bugs import *; kept = overrun(np.zeros(3)); print(SITE)'
        PYTHONPATH=. RANK=7 python -c 'from bugs import *; overrun(np.zeros(4))'
        bare/bin/python -c 'print(SITE, "and untouched")'
        """,
    )
    done = project.run("--findings=found.json", "--record=t.csv", "job.sh", PYTHONPATH="mine")
    assert (done.returncode, done.stdout) == (3, "customised\ncustomised and untouched\n")
    found = project.findings()
    assert [(each["nbytes"], each["process"], each["rank"]) for each in found] == [
        (8, "forked", None),
        (16, "spawned", None),
        (24, "python", None),
        (32, "python", 7),
    ]
    assert (
        done.stderr.count("overrun:") == 4 and f"rank 7, process {found[3]['pid']}" in done.stderr
    )
    assert "host, on a private broker, 5 processes" in done.stderr
    assert "bare/bin/python ran unhooked: it lacks arena-broker" in done.stderr
    traces = {path.name: path.read_text() for path in project.folder.glob("t*.csv")}
    assert len(traces) == 5 and "t-rank7.csv" in traces
    assert sorted("overrun" in text for text in traces.values()) == [0, 1, 1, 1, 1]


def test_pytorch_is_hooked_only_when_its_import_has_finished(project):
    code = "import torch; print(torch.empty(4).isnan().all().item(), torch.zeros(1).numpy())"
    done = project.run(project.joined, "--poison", "python", "-W", "error", "-c", code)
    assert output(done) == "True [0.]\n" and "no final figures" not in done.stderr


def test_children_are_left_alone_unless_asked_for_and_the_summary_says_so(project):
    project.write("workers.py", WORKERS)
    plain = project.run(project.joined, "workers.py")
    assert "not watched: child processes (--debug and --record follow them)" in plain.stderr
    alone = project.run(project.joined, "--debug", "--no-children", "python", "workers.py")
    assert "not watched: child processes (--no-children)" in alone.stderr
    for done in (plain, alone):
        assert done.returncode == 0 and f"{project.broker.socket}: 1 allocation," in done.stderr


def test_processes_share_a_private_broker_that_status_and_top_show(project):
    project.write(
        "parent.py",
        """
        import subprocess, sys, numpy
        look = "arena-broker top --count 1 >&2; arena-broker status --json"
        subprocess.run([sys.executable, "-c", f"import numpy, os; os.system({look!r})"])
        """,
    )
    done = project.run("--debug", "--name=myjob", "parent.py", ARENA_BROKER_DIR=str(project.folder))
    [broker] = json.loads(output(done))["brokers"]
    assert [client["name"] for client in broker["clients"]] == ["myjob", "myjob"]
    assert len(re.findall("^myjob ", done.stderr, re.M)) == 2


def test_separate_runs_under_rank_keep_their_own_files(project):
    project.write("p.py", "import os; from bugs import *; overrun(np.zeros(int(os.environ['N'])))")
    for rank in (1, 0):
        flags = project.joined, "--findings=found.json", "--record=t.csv"
        assert project.run(*flags, "p.py", RANK=str(rank), N=str(rank + 1)).returncode == 3
    for rank, suffix in enumerate(("", "-rank1")):
        [finding] = project.findings(f"found{suffix}.json")
        assert (finding["rank"], finding["nbytes"]) == (rank, 8 * (rank + 1))
        assert "overrun" in (project.folder / f"t{suffix}.csv").read_text()


def test_a_command_keeps_its_exit_status_and_gets_the_runs_signals(project):
    done = project.run("--debug", "sh", "-c", "exit 7")
    assert done.returncode == 7 and "no Python process under the command" in done.stderr
    command = [sys.executable, "-m", "arena_cli", "run", "sh", "-c", "echo up; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert b"arena-broker run:" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGTERM
