"""The manifests for the Spark pod orchestrator keep within what its version 1.13 reads."""

import itertools
import subprocess

import pytest
import yaml

from arena_core.sizes import parse_size
from tests.deploy.pods import Pod, command_of, pod_spec
from tests.deploy.processes import DEPLOY, ROOT

FOLDER = DEPLOY / "dgx-spark"
MANIFESTS = sorted(FOLDER.glob("*.yaml"))
KNOWN_FIELDS = set(
    """apiVersion kind metadata name spec restartPolicy volumes hostPath path containers image
    command args env value livenessProbe exec initialDelaySeconds periodSeconds timeoutSeconds
    failureThreshold resources requests limits cpu memory nvidia.com/gpu securityContext runAsUser
    runAsNonRoot capabilities drop volumeMounts mountPath readOnly emptyDir medium""".split()  # noqa: SIM905
)


def faults(text):
    """List what the orchestrator would drop or misread."""
    found = []
    for token, following in itertools.pairwise(yaml.scan(text)):
        line = token.start_mark.line + 1
        if token.id in ("{", "[", "<anchor>", "<alias>", "<tag>"):
            found.append(f"{line}: flow style, an anchor or a tag")
        elif token.id == ":" and following.id == "-":  # an indented list opens with its own token
            found.append(f"{line}: a list that is not indented")
        elif token.id == "?" and following.value not in KNOWN_FIELDS:
            found.append(f"{line}: the field {following.value}")
        elif token.id == "<scalar>" and token.end_mark.line != token.start_mark.line:
            found.append(f"{line}: a value of several lines")
    for line, content in enumerate(text.splitlines(), 1):
        if " #" in content.strip():
            found.append(f"{line}: a trailing comment")
    return found


@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_it_keeps_to_the_subset(path):
    assert faults(path.read_text()) == []
    containers = pod_spec(path)["containers"]
    assert all("nvidia.com/gpu" in each["resources"]["limits"] for each in containers)
    assert sum("nvidia.com/gpu" in each["resources"]["requests"] for each in containers) == 1
    assert not any("livenessProbe" in each for each in containers[1:])


@pytest.mark.parametrize(
    "text",
    ["args:\n- a", "args: [a]", "spec: {}", "name: a # b", "initContainers: a", "name: |\n  a\n"],
)
def test_the_check_of_the_subset_notices(text):
    assert len(faults(text)) == 1


def test_the_budget_fits_in_the_brokers_memory_limit(short_path):
    broker = Pod("dgx-spark/train.yaml", short_path).broker
    (flag,) = [word for word in broker["args"] if word.startswith("--capacity=")]
    assert parse_size(flag.partition("=")[2]) < parse_size(broker["resources"]["limits"]["memory"])


@pytest.mark.parametrize(
    ("recipe", "status", "result"),
    [
        ("mkdir results; echo passed >results/gpu-check.json", 0, "passed\n"),
        ("mkdir results; echo failed >results/gpu-check.json; false", 2, "failed\n"),
        ("false", 2, None),
    ],
)
def test_the_check_reports_through_files(tmp_path, recipe, status, result):
    """The manifest's command, on a checkout whose `make gpu-check` is the given recipe."""
    checkout, results = tmp_path / "checkout", tmp_path / "results"
    for stale in (checkout / "results", results):
        stale.mkdir(parents=True)
        (stale / "gpu-check.json").write_text("from an earlier run")
    (checkout / "deploy").symlink_to(DEPLOY)
    (checkout / "Makefile").write_text(f"gpu-check:\n\techo checking; {recipe}\n")
    assert "\ngpu-check:" in (ROOT / "Makefile").read_text()

    (container,) = pod_spec(FOLDER / "gpu-check.yaml")["containers"]
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    command = [f"{tmp_path}{w}" if w.startswith(mounts) else w for w in command_of(container)]
    assert subprocess.run(command).returncode == status

    written = {path.name: path.read_text() for path in results.iterdir()}
    assert written["gpu-check.status"] == f"{status}\n"
    assert written.get("gpu-check.json") == result
    assert "checking" in written["gpu-check.log"]
