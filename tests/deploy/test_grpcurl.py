"""docs/grpcurl.md runs as written, and prints what it says."""

import os
import re
import subprocess

from tests.deploy.processes import PATH, ROOT, background


def test_the_walk_through(short_path):
    blocks = re.findall(
        r"^```(\w+)\n(.*?)^```", (ROOT / "docs/grpcurl.md").read_text(), re.M | re.S
    )
    assert [kind for kind, _ in blocks] == ["bash", "text"] * (len(blocks) // 2) != []
    script, expected = ("".join(text for _, text in blocks[first::2]) for first in (0, 1))

    env = os.environ | {"PATH": PATH, "TMPDIR": str(short_path)}
    with (
        (short_path / "output").open("w+") as output,
        background(
            "bash",
            "-euo",
            "pipefail",
            "-c",
            script,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
        ) as shell,
    ):
        status = shell.wait()
    assert ((short_path / "output").read_text(), status) == (expected, 0)
