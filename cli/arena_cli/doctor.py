"""Check what the broker needs on this machine, and say what to do about each failure."""

from __future__ import annotations

import argparse
import json
import os
import resource
import sys
import textwrap
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from arena_broker.config import VERSION
from arena_broker.daemon import probe
from arena_cli import brokers
from arena_client.transport import discovery
from arena_core import linux
from arena_core.devices import open_device
from arena_core.devices.cuda.device import CudaDevice
from arena_core.devices.cuda.driver import Driver
from arena_core.errors import ArenaError, DeviceError
from arena_core.sizes import format_size
from arena_kernels import CompileError, compile_kernels
from arena_proto import addresses

_JSON_FORMAT = 1
_ENOUGH_FILES = 8192
_OLDEST_CUDA = 12000
_OLDEST_FOR_BINDINGS_13 = 12030  # they ask the driver for this version of cuStreamGetCaptureInfo
_EXCLUSIVE_PROCESS = 3  # a CUcomputemode

_EXTRA = "pip install 'arena-broker[cuda12]', or [cuda13] to match the driver"
_FIND_THE_GPU = (
    "check that nvidia-smi lists it, that CUDA_VISIBLE_DEVICES does not hide it, and that any "
    "container was started with it"
)
_HANDLE_ADVICE = {
    "fd": "Update the driver. Until then --handles auto serves IPC handles, whose segments do not "
    "merge and do not outlive the broker.",
    "ipc": "Only --handles ipc and gRPC-only clients need them. In containers, the broker and its "
    "clients must share PID and IPC namespaces.",
}


class Check(NamedTuple):
    result: str  # ok; none, for something optional that is absent; warn; or fail
    subject: str
    found: str
    advice: str = ""


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="arena-broker doctor", description=__doc__)
    parser.add_argument(
        "--device",
        metavar="N|host",
        help="check only this device, and fail without it; default: the host and every GPU",
    )
    parser.add_argument("--json", action="store_true", help="print the checks for programs")
    options = parser.parse_args(arguments)
    done = []
    for check in _checks(options.device):
        done.append(check)
        if not options.json:
            _show(check)
    if options.json:
        listed = [check._asdict() for check in done]
        print(json.dumps({"format": _JSON_FORMAT, "checks": listed}, indent=2))
    return int(any(check.result == "fail" for check in done))


def _show(check: Check) -> None:
    print(f"{check.result:6}{check.subject:20}{check.found}", flush=True)
    if check.advice:
        advice = textwrap.fill(check.advice, 74, break_on_hyphens=False, break_long_words=False)
        print(textwrap.indent(advice, " " * 26))


def _checks(device: str | None) -> Iterator[Check]:
    python = sys.version.split()[0]
    yield Check("ok", "arena-broker", f"{VERSION}, on Python {python}, Linux {os.uname().release}")
    yield from _system()
    if device in (None, "host"):
        yield from _host()
    if device != "host":
        yield from _cuda(device and device.removeprefix("cuda:"))
    yield from _extras()
    yield from _brokers()


def _system() -> Iterator[Check]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if files >= _ENOUGH_FILES:
        yield Check("ok", "open files", f"up to {files}")
    else:
        advice = f"Each segment takes one. Raise the hard limit to {_ENOUGH_FILES} or more."
        yield Check("warn", "open files", f"only {files}", advice)
    try:
        os.close(linux.pidfd_open(os.getpid()))
        yield Check("ok", "process watching", "pidfd works")
    except OSError as error:
        advice = (
            "A dead client's memory may stay charged while a child that it forked lives. Use "
            "Linux 5.3 or later, and let any seccomp profile allow pidfd_open."
        )
        yield Check("warn", "process watching", f"no pidfd: {error}", advice)
    directory = addresses.user_directory(os.environ)
    if os.path.exists(directory) and (reason := addresses.why_unsafe(directory)):
        advice = "Remove it, or set ARENA_BROKER_DIR to a directory that only you can write."
        yield Check("fail", "socket directory", reason, advice)
    else:
        yield Check("ok", "socket directory", str(directory))


def _host() -> Iterator[Check]:
    host = open_device("host")
    free, total = map(format_size, host.memory())
    yield Check("ok", "host", f"{free} available of {total}, within any cgroup limit")
    if reason := probe.why_not(host, "fd"):
        advice = "The host device needs memfd_create and file seals. Check any seccomp profile."
        yield Check("fail", "host fd handles", reason, advice)
    else:
        yield Check("ok", "host fd handles", "a second process opened one and wrote to it")


def _cuda(wanted: str | None) -> Iterator[Check]:
    try:
        driver = Driver()
        version, count = int(driver("cuDriverGetVersion")), len(driver.uuids())
    except ArenaError as error:
        expected = wanted or Path("/dev/nvidiactl").exists()
        fix = f": {_EXTRA}" if isinstance(error.__cause__, ImportError) else f", {_FIND_THE_GPU}"
        advice = f"Only the host device works. For a GPU{fix}."
        yield Check("fail" if expected else "none", "CUDA", str(error), advice)
        return
    bindings = _installed("cuda-bindings") or "unknown"
    found = f"driver for CUDA {version // 1000}.{version % 1000 // 10}, cuda-bindings {bindings}"
    major = bindings.partition(".")[0]
    if version < _OLDEST_CUDA:
        yield Check("fail", "CUDA", found, "Update the NVIDIA driver to one for CUDA 12 or later.")
        return
    if major.isdigit() and int(major) >= 13 and version < _OLDEST_FOR_BINDINGS_13:
        advice = "Run pip install 'cuda-bindings<13', or update the driver to one for CUDA 12.3."
        yield Check("fail", "CUDA", found, advice)
    else:
        yield Check("ok", "CUDA", found)
    for name in [wanted] if wanted else map(str, range(count)):
        try:
            yield from _gpu(CudaDevice(name))
        except ArenaError as error:
            advice = "See nvidia-smi for its state, and CUDA_VISIBLE_DEVICES for its number."
            yield Check("fail", f"cuda:{name}", str(error), advice)


def _gpu(gpu: CudaDevice) -> Iterator[Check]:
    shared = " shared with the host" if gpu.uses_host_memory else ""
    yield Check("ok", gpu.name, f"{gpu.model}, {format_size(gpu.memory()[1])}{shared}, {gpu.uuid}")
    # In exclusive mode, a context in this process would lock out the probe's second process.
    exclusive = gpu.attribute("COMPUTE_MODE") == _EXCLUSIVE_PROCESS
    if exclusive:
        advice = "It admits one context. Use --no-zero and lease mode, or turn on MPS."
        yield Check("warn", f"{gpu.name} mode", "exclusive process", advice)
    reasons = {kind: probe.why_not(gpu, kind, read_back=not exclusive) for kind in _HANDLE_ADVICE}
    for kind, reason in reasons.items():
        subject = f"{gpu.name} {kind} handles"
        if not reason:
            yield Check("ok", subject, "a second process opened one and wrote to it")
        elif all(reasons.values()):
            advice = "With neither kind, no broker can use this GPU. Update the driver, and check "
            yield Check("fail", subject, reason, advice + "that the GPU has free memory.")
        else:
            yield Check("warn", subject, reason, _HANDLE_ADVICE[kind])
    yield _kernels(gpu)


def _kernels(gpu: CudaDevice) -> Check:
    major, minor = (gpu.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    subject, loss = f"{gpu.name} kernels", "Debug mode needs them, and poison is slower without."
    try:
        image = compile_kernels(10 * major + minor)
        with gpu.context.bound() as driver:
            driver.api.cuModuleUnload(driver("cuModuleLoadData", image))
    except CompileError as error:
        return Check("warn", subject, str(error), f"{loss} For NVRTC: {_EXTRA}.")
    except DeviceError as error:
        return Check("warn", subject, str(error), f"{loss} Use an NVRTC no newer than the driver.")
    return Check("ok", subject, f"NVRTC compiled them for sm_{major}{minor}, and they load")


def _extras() -> Iterator[Check]:
    names = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
    cupys = [f"{name} {version}" for name in names if (version := _installed(name))]
    sklearn = _installed("scikit-learn")
    extras = [
        ("CuPy", ", ".join(cupys), f"For storage.cupy() and its hook: {_EXTRA}."),
        ("PyTorch", _installed("torch"), "For storage.torch() and its hook: pip install torch."),
        ("scikit-learn", sklearn, "For arena-broker demo: pip install scikit-learn."),
    ]
    for subject, found, advice in extras:
        if not found:
            yield Check("none", subject, "not installed", advice)
        elif subject == "CuPy" and len(cupys) > 1:
            yield Check("warn", subject, found, "They overwrite each other. Keep only one.")
        else:
            yield Check("ok", subject, found)


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _brokers() -> Iterator[Check]:
    try:
        given = os.environ.get("ARENA_BROKER_SOCKET")
        sockets = brokers.find(given) if given else list(discovery.brokers(os.environ).values())
    except (ArenaError, ValueError) as error:
        yield Check("fail", "broker", str(error), "Correct the directory or ARENA_BROKER_SOCKET.")
        return
    if not sockets:
        yield Check("none", "broker", "none is running", "Run arena-broker, or use spawn().")
    for socket in sockets:
        try:
            status = brokers.status_of(socket, timeout=5.0)
        except ArenaError as error:
            yield Check("warn", "broker", str(error), "Start it, or see its log.")
            continue
        found = f"{status.device.name} is {status.state} on {socket}, version {status.version}"
        if status.state == "serving":
            yield Check("ok", "broker", found)
        else:
            yield Check("warn", "broker", found, "It takes no new clients. Restart it.")
