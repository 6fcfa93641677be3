"""A real Prometheus, with the shipped configuration and rules."""

import contextlib
import json
import re
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml

import arena_client as ac
from tests.deploy.pods import Pod
from tests.deploy.processes import DEPLOY, background, run
from tests.support.brokers import eventually

CONFIG = DEPLOY / "prometheus" / "prometheus.yml"
RULES = DEPLOY / "prometheus" / "rules.yml"
FIRING = 'ALERTS{alertstate="firing"}'


def query(expression):
    url = f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(expression)}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), opener.open(url) as reply:
        return json.load(reply)["data"]["result"]
    return []


def test_promtool_accepts_the_rules():
    assert "4 rules found" in run("promtool", "check", "rules", RULES)


def test_each_alert_fires_when_it_should_and_not_otherwise():
    assert "SUCCESS" in run("promtool", "test", "rules", Path(__file__).with_name("rules_test.yml"))


def test_it_discovers_the_sidecar_scrapes_it_and_alerts_on_a_refusal(api_server, short_path):
    pod, namespace = Pod("kubernetes/sidecar", short_path), api_server.namespace()
    api_server.create_pod(namespace, pod.spec, "train")
    running = {"status": {"phase": "Running", "podIP": "127.0.0.1"}}  # as a kubelet would report
    patch = ["--subresource=status", "--type=merge", f"--patch={json.dumps(running)}"]
    api_server.kubectl("patch", "pod/train", "-n", namespace, *patch)

    config = yaml.safe_load(CONFIG.read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(CONFIG.with_name(name)) for name in config["rule_files"]]
    (discovery,) = config["scrape_configs"][0]["kubernetes_sd_configs"]
    discovery["kubeconfig_file"] = str(api_server.kubeconfig)
    (short_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    prometheus = [
        "prometheus",
        f"--config.file={short_path}/prometheus.yml",
        f"--storage.tsdb.path={short_path}/data",
        "--web.listen-address=127.0.0.1:9090",
    ]

    with pod.start(pod.broker), background(*prometheus):
        address = pod.env(pod.job)["ARENA_BROKER_SOCKET"]
        with ac.connect(address, quota="16MiB", wait=120, timeout=60) as arena:
            held = arena.alloc("8MiB")
            (live,) = eventually(lambda: query("arena_broker_live_bytes > 0"), 120)
            assert float(live["value"][1]) == held.nbytes
            assert (live["metric"]["namespace"], live["metric"]["pod"]) == (namespace, "train")
            for name in set(re.findall(r"\b(?:arena_broker|process)_\w+", RULES.read_text())):
                assert query(name), f"the rules use {name}, which the broker does not export"
            assert not query(FIRING)

            with pytest.raises(ac.OutOfMemoryError):
                arena.alloc("32MiB")
            (alert,) = eventually(lambda: query(FIRING), 60)
    assert alert["metric"]["alertname"] == "ArenaBrokerRefusingMemory"
    assert alert["metric"]["reason"] == "quota"
