"""The memory that Linux and the process's cgroups allow, read from a made-up root."""

import pytest

from arena_core.devices.host.pages import system_memory
from arena_core.sizes import GIB

MEMINFO = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n"


def version_2(group, limit, used, cache=0):
    return {
        f"sys/fs/cgroup/{group}/memory.max": f"{limit}\n",
        f"sys/fs/cgroup/{group}/memory.current": f"{used}\n",
        f"sys/fs/cgroup/{group}/memory.stat": f"anon 5\ninactive_file {cache}\nactive_file 0\n",
    }


VERSION_1 = {
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{4 * GIB}\n",
    "sys/fs/cgroup/memory/job/memory.usage_in_bytes": f"{3 * GIB}\n",
    "sys/fs/cgroup/memory/job/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB}\n",
}

CASES = {
    "no cgroups": (None, {}, (40, 64)),
    "no limit": ("0::/job", version_2("job", "max", GIB), (40, 64)),
    "a limit": ("0::/job", version_2("job", 8 * GIB, 3 * GIB), (5, 8)),
    "cache is available": ("0::/job", version_2("job", 8 * GIB, 7 * GIB, 2 * GIB), (3, 8)),
    "over the limit": ("0::/job", version_2("job", GIB, 2 * GIB), (0, 1)),
    "a limit above the machine's": ("0::/job", version_2("job", 99 * GIB, 0), (40, 64)),
    "a tighter parent": (
        "0::/pod/job",
        version_2("pod/job", 8 * GIB, GIB) | version_2("pod", 10 * GIB, 8 * GIB),
        (2, 8),
    ),
    "a container that sees the host's path": ("0::/a/b", version_2(".", 2 * GIB, GIB), (1, 2)),
    "version 1": ("5:cpu:/other\n4:memory:/job\n0::/", VERSION_1, (2, 4)),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_system_memory(tmp_path, membership, files, expected):
    files = files | {"proc/meminfo": MEMINFO}
    if membership:
        files["proc/self/cgroup"] = membership + "\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system_memory(tmp_path) == tuple(each * GIB for each in expected)
