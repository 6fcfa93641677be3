"""The Dockerfile's build stage, run with no container engine.

Its own RUN lines run on a copy of the build context, with the image's paths moved under a scratch
directory and an empty virtual environment in place of the base image's Python.
"""

import os
import re
import shutil
import sys

import pytest

from tests import standin
from tests.deploy.processes import DEPLOY, ROOT, background, run

pytestmark = pytest.mark.timeout(1500)

DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
_, BUILD_STAGE, FINAL_STAGE = re.split(r"^FROM .*$", DOCKERFILE, flags=re.M)
SHARED_STEPS, CUDA_STEPS = re.split(r"^ARG CUDA=.*$", BUILD_STAGE, flags=re.M)


def copy_context(target):
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert [each for each in lines if each[0] not in "#!"] == ["*", "**/__pycache__"]
    for name in (each[1:] for each in lines if each.startswith("!")):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, target / name)


def execute(steps, root, **arguments):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    env |= {"PATH": f"{root}/base/bin:{os.defpath}", **arguments}
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)$", steps, re.M):
        if (instruction, rest) == ("COPY", ". /src"):
            copy_context(root / "src")
        else:
            assert instruction == "RUN", f"this test cannot follow {instruction} {rest}"
            moved = re.sub(r"(?<= )/(src|wheels|opt)\b", rf"{root}/\1", rest)
            assert not re.search(rf" (?!{re.escape(str(root))})/", moved), f"{rest} would escape"
            run("sh", "-c", moved, env=env, cwd=root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("image")
    run(sys.executable, "-m", "venv", root / "base")
    execute(SHARED_STEPS, root)
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_what_the_steps_install_serves_a_gpu_and_trains(root, short_path, cuda):
    prefix = root / "opt" / "arena-broker"
    shutil.rmtree(prefix, ignore_errors=True)
    execute(CUDA_STEPS, root, CUDA=cuda)

    env = {
        "PATH": f"{prefix}/bin",
        "LD_LIBRARY_PATH": str(standin.build()),
        "ARENA_BROKER_SOCKET": str(short_path / "broker.sock"),
        "ARENA_BROKER_TIMEOUT": "60",
    }
    version = "from importlib.metadata import version; print(version('cuda-bindings'))"
    assert run("python", "-c", version, env=env, cwd=short_path).startswith(f"{cuda}.")
    train = ["with-broker", "--device=0", "--", "python", prefix / "examples" / "train.py"]
    with (
        (short_path / "output").open("w") as output,
        background(*train, env=env, cwd=short_path, stdout=output) as job,
    ):
        assert job.wait() == 0
    assert (short_path / "output").read_text().startswith("trained for 100 steps on cuda:0")


def test_another_cuda_version_stops_the_build(root):
    with pytest.raises(AssertionError, match="CUDA must be 12 or 13, not '11'"):
        execute(CUDA_STEPS, root, CUDA="11")


def test_the_final_stage_takes_that_environment_and_leaves_root():
    assert "COPY --from=build /opt/arena-broker /opt/arena-broker\n" in FINAL_STAGE
    assert re.findall(r"^USER (\d+)", FINAL_STAGE, re.M) == ["10001"]
