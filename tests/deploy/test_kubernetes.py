"""What a real API server makes of the manifests."""

import json
import re
import shutil

import pytest

from tests.deploy.pods import KUSTOMIZE_BASES, documents, pod_spec
from tests.deploy.processes import DEPLOY, ROOT

SIDECAR = DEPLOY / "kubernetes" / "sidecar"


@pytest.mark.parametrize("base", KUSTOMIZE_BASES, ids=lambda path: path.name)
def test_a_base_and_the_pod_it_would_make_are_accepted_as_restricted(api_server, base):
    namespace = api_server.namespace()
    api_server.kubectl("apply", "-n", namespace, "--validate=strict", "--kustomize", base)
    api_server.create_pod(namespace, pod_spec(base))


def test_the_executor_template_is_accepted_as_restricted(api_server):
    template = DEPLOY / "spark" / "executor-pod.yaml"
    api_server.kubectl("create", "-n", api_server.namespace(), "--filename", template)


def test_the_server_does_refuse_what_is_not_restricted(api_server):
    namespace = api_server.namespace()
    (job,) = [each for each in documents(SIDECAR) if each["kind"] == "Job"]
    spec = job["spec"]["template"]["spec"]
    del spec["initContainers"][0]["securityContext"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        api_server.create_pod(namespace, spec)
    with pytest.raises(AssertionError, match="would violate PodSecurity"):
        api_server.kubectl("create", "-n", namespace, "--filename=-", input=json.dumps(job))


@pytest.mark.parametrize("name", ["train.yaml", "gpu-check.yaml"])
def test_a_dgx_spark_manifest_is_a_valid_pod(api_server, name):
    # They are not for Kubernetes, and need hostPath, which only this level allows.
    api_server.create_pod(api_server.namespace("privileged"), pod_spec(DEPLOY / "dgx-spark" / name))


def test_the_manuals_overlay_works_and_both_containers_still_share_one_claim(api_server, tmp_path):
    (overlay,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)
    shutil.copytree(DEPLOY, tmp_path / "arena-broker" / "deploy")
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "kustomization.yaml").write_text(overlay)
    api_server.kubectl("apply", "-n", api_server.namespace(), "--kustomize", folder)

    (template,) = [each for each in documents(folder) if each["kind"] == "ResourceClaimTemplate"]
    spec = pod_spec(folder)
    (claim,) = spec["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == template["metadata"]["name"] == "resnet-one-gpu"
    for container in (*spec["initContainers"], *spec["containers"]):
        assert container["image"].startswith("my-team/")
        assert container["resources"]["claims"] == [{"name": claim["name"]}]


@pytest.mark.parametrize(
    "manifest",
    ["kubernetes/sidecar/job.yaml", "kubernetes/single-container/job.yaml", "dgx-spark/train.yaml"],
)
def test_training_has_shared_memory(manifest):
    spec = pod_spec(DEPLOY / manifest)
    mounts = {each["mountPath"]: each["name"] for each in spec["containers"][-1]["volumeMounts"]}
    (volume,) = [each for each in spec["volumes"] if each["name"] == mounts["/dev/shm"]]
    assert volume["emptyDir"] == {"medium": "Memory"}
