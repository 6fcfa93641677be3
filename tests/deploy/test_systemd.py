"""The template unit: systemd's own check of it, and its command line. systemd does not run it."""

import grp
import os
import re
import shlex
import stat
import sys
from pathlib import Path

from arena_client.transport.discovery import find_broker
from arena_proto import addresses
from tests.deploy.processes import DEPLOY, background, run

UNIT = DEPLOY / "systemd" / "arena-broker@.service"
PREFIX = Path(sys.executable).parents[1]


def setting(name):
    (value,) = re.findall(rf"^{name}=(.*)$", UNIT.read_text(), re.M)
    return value


def test_systemd_finds_no_fault_in_it(tmp_path):
    (tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/arena-broker", str(PREFIX)))
    instance = tmp_path / "arena-broker@0.service"
    # An unknown key or value is only a warning, so any mention of the unit counts.
    report = run("sh", "-c", 'systemd-analyze verify "$0" 2>&1', instance)
    assert "arena-broker" not in report


def test_its_command_serves_where_clients_look_and_lets_the_group_in(short_path):
    assert Path("/run", setting("RuntimeDirectory")) == addresses.SYSTEM_DIRECTORY
    assert setting("RuntimeDirectoryPreserve") == "yes"
    local = {
        "/opt/arena-broker": str(PREFIX),
        str(addresses.SYSTEM_DIRECTORY): str(short_path),
        f"--group={setting('Group')}": f"--group={grp.getgrgid(os.getgid()).gr_name}",
        "%i": "host",
    }
    command = setting("ExecStart")
    for shipped, here in local.items():
        assert shipped in command
        command = command.replace(shipped, here)

    socket = short_path / "host.sock"
    with background(*shlex.split(command)):
        run(PREFIX / "bin" / "arena-broker", "health", "--socket", socket, "--wait", "120")
        assert find_broker({"ARENA_BROKER_DIR": str(short_path)}) == socket
        assert stat.S_IMODE(socket.stat().st_mode) == 0o660
