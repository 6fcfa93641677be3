"""A program that needs memory files, seals and process descriptors, for checking a Python build."""

import json
import subprocess
import sys

import numpy as np

import arena_client

with arena_client.spawn("host", "64MiB") as owner:
    owner.publish("weights", {"w": np.arange(4.0)})
    with arena_client.connect(owner.address) as reader:
        assert reader.attach("weights")["w"].numpy().tolist() == [0, 1, 2, 3]
    block = owner.alloc(1024)
    assert block.ptr
    block.free()

doctor = [sys.executable, "-m", "arena_cli", "doctor", "--device=host", "--json"]
report = subprocess.run(doctor, capture_output=True, check=True, timeout=60).stdout
results = {check["subject"]: check["result"] for check in json.loads(report)["checks"]}
assert results["process watching"] == results["host fd handles"] == "ok", results
print(f"the smoke test passed under {sys.version}")
