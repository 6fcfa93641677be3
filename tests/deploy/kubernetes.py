"""A real kube-apiserver over a real etcd. There is no scheduler, controller or kubelet."""

import contextlib
import json
import os
import secrets
import subprocess

from tests.deploy.processes import background, run
from tests.support.brokers import eventually

ADDRESS = "https://127.0.0.1:6443"


class ApiServer:
    def __init__(self, directory):
        self.kubeconfig = directory / "kubeconfig"
        self._directory = directory
        self._token = secrets.token_hex()

    @contextlib.contextmanager
    def running(self):
        home = self._directory
        (home / "tokens.csv").write_text(f"{self._token},test,test,system:masters\n")
        run("openssl", "genrsa", "-out", home / "accounts.key", "2048")
        self._write_kubeconfig()
        server = [
            "kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--etcd-servers=http://127.0.0.1:2379",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--cert-dir={home}",
            f"--token-auth-file={home}/tokens.csv",
            f"--service-account-issuer={ADDRESS}",
            f"--service-account-key-file={home}/accounts.key",
            f"--service-account-signing-key-file={home}/accounts.key",
        ]
        with (
            (home / "log").open("w") as log,
            background("etcd", f"--data-dir={home}/etcd", stderr=log),
            background(*server, stderr=log) as process,
        ):
            eventually(lambda: process.poll() is not None or self._ready(), 150)
            assert process.poll() is None, (home / "log").read_text()
            yield self

    def _write_kubeconfig(self):
        cluster = {"server": ADDRESS, "certificate-authority": f"{self._directory}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def command(self, *arguments):
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._directory}/cache"]
        # A Job that breaks Pod Security is only warned about.
        return ["kubectl", *own, "--warnings-as-errors", *map(os.fspath, arguments)]

    def _ready(self):
        return not subprocess.run(
            self.command("get", "--raw=/readyz"), capture_output=True
        ).returncode

    def kubectl(self, *arguments, **options):
        return run(*self.command(*arguments), **options)

    def namespace(self, level="restricted"):
        """Make a namespace that enforces a Pod Security level, and return its name."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        items = [
            {"kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
        ]
        text = "".join(json.dumps({"apiVersion": "v1", **item}) for item in items)
        self.kubectl("create", "--filename=-", input=text)
        return name

    def create_pod(self, namespace, spec, name="pod"):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "-n", namespace, "--filename=-", input=json.dumps(pod))
