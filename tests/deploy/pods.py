"""Runs a manifest's containers as processes, in place of a container runtime.

Each has its own command, variables and process namespace. A volume is a directory that its mount
path is rewritten to, and the device is the host.
"""

import contextlib
import os
import subprocess

import yaml

from tests.deploy.processes import DEPLOY, EXAMPLES, PATH, background, run
from tests.support.brokers import eventually

KUSTOMIZE_BASES = sorted(path.parent for path in DEPLOY.rglob("kustomization.yaml"))
WITH_A_BROKER = [
    "kubernetes/sidecar",
    "kubernetes/single-container",
    "spark/executor-pod.yaml",
    "dgx-spark/train.yaml",
]


def documents(path):
    text = run("kubectl", "kustomize", path) if path.is_dir() else path.read_text()
    return list(yaml.safe_load_all(text))


def pod_spec(path):
    (owner,) = [each for each in documents(path) if each["kind"] in ("Job", "Pod")]
    return owner["spec"]["template"]["spec"] if owner["kind"] == "Job" else owner["spec"]


def command_of(container):
    return [*container.get("command", []), *container.get("args", [])]


class Pod:
    def __init__(self, manifest, directory):
        self.spec = pod_spec(DEPLOY / manifest)
        containers = [*self.spec.get("initContainers", []), *self.spec["containers"]]
        self.broker, self.job = containers[0], containers[-1]
        self._directory = directory
        for volume in self.spec["volumes"]:
            (directory / volume["name"]).mkdir()
            (directory / volume["name"]).chmod(0o777 if "emptyDir" in volume else 0o755)

    def _local(self, container, word):
        for mount in container["volumeMounts"]:
            if f"{word}/".startswith(mount["mountPath"] + "/"):
                return f"{self._directory / mount['name']}{word.removeprefix(mount['mountPath'])}"
        if word.startswith("/opt/arena-broker/examples/"):
            return str(EXAMPLES / os.path.basename(word))
        assert not word.startswith("/"), f"{word} is on no volume of {container['name']}"
        if word.startswith("--capacity="):  # the machine under the test may be smaller
            return "--capacity=1GiB"
        return "--device=host" if word == "--device=0" else word

    def env(self, container):
        own = {each["name"]: self._local(container, each["value"]) for each in container["env"]}
        return {"PATH": PATH, **own}

    @contextlib.contextmanager
    def start(self, container, command=None):
        words = [self._local(container, word) for word in command or command_of(container)]
        with background(
            *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *words),
            env=self.env(container),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as process:
            yield process

    def probes(self):
        """Run each of the broker's probes, and return whether it passed."""
        kinds = [key for key in self.broker if key.endswith("Probe")]
        return {kind: self._probe(self.broker[kind]) for kind in kinds}

    def _probe(self, probe):
        command, env = probe["exec"]["command"], self.env(self.broker)
        return not subprocess.run(command, env=env, capture_output=True).returncode

    def await_healthy(self):
        eventually(lambda: all(self.probes().values()), 120)
