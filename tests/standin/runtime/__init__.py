"""A stand-in CUDA runtime, cuBLAS and cuDNN over the stand-in driver.

With them, the CUDA 13 builds of PyTorch and CuPy run with no GPU. Copies, stream order and capture
rules are real. The frameworks' kernels compute nothing.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

from tests import standin
from tests.standin.compiling import cached, compile_all, gxx, link

_HERE = Path(__file__).resolve().parent
_DRIVER, _RUNTIME, _LIBRARIES = "libcuda.so.1", "libcudart.so.13", "libstandin_math.so"
_ALREADY_EXPORTED = re.compile(r"cu(Init|DriverGetVersion|GetProcAddress(_v2)?|GetExportTable)")


def environment() -> dict[str, str]:
    """Return ``os.environ`` changed so that a child process loads the driver and the runtime."""
    folder, env = build(), standin.environment()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        env["CUDA_VISIBLE_DEVICES"] = visible
    # LD_PRELOAD has no way to quote a space in a path, so it holds bare names.
    for name, first in {
        "LD_LIBRARY_PATH": str(folder),
        "LD_PRELOAD": os.pathsep.join([_DRIVER, _RUNTIME, _LIBRARIES]),
        "PYTHONPATH": str(_HERE / "site"),
    }.items():
        env[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
    return env | {
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # otherwise PyTorch needs NVML
    }


def build() -> Path:
    """Build the libraries for this Python's packages, and return the folder that holds them."""
    driver, include = standin.build(), _headers()
    users = sorted(path for site in sys.path for path in Path(site).glob("torch/lib/*.so"))
    sources = [path for path in sorted(_HERE.rglob("*")) if path.suffix in (".cpp", ".h")]
    return cached(
        [*sources, Path(__file__), include / "cuda.h"],
        functools.partial(_make, driver, include, users),
        driver.name,
        [(path.name, path.stat().st_size) for path in users],
    )


def _headers() -> Path:
    for site in sys.path:
        if (include := Path(site, "nvidia/cu13/include")).joinpath("cuda_runtime_api.h").exists():
            return include
    raise RuntimeError(
        f"{sys.executable} has no CUDA 13 headers. They are in the nvidia-cuda-runtime package, "
        "which PyTorch's CUDA 13 build installs; `make test-cuda` sets up such an environment"
    )


def _make(driver: Path, include: Path, users: list[Path], folder: Path) -> None:
    (folder / "exports.inc").write_text("".join(map(_export, _driver_functions(include))))
    wanted = _undefined_symbols(users)
    # The definitions in this folder take precedence over these weak ones.
    (folder / "missing.cpp").write_text(
        "#include <cstdio>\n"
        + "".join(
            _weak(name, f'std::fputs("the stand-in runtime lacks {name}\\n", stderr); return 801;')
            for name in wanted
            if re.match("_*cuda[A-Z]", name)
        )
    )
    (folder / "succeeding.cpp").write_text(
        "".join(
            _weak(name, "return 0;")
            for name in wanted
            if re.match("(cublas|cudnn)(?!.*(Version|ErrorString|GetProperty))", name)
        )
    )
    (folder / "versions").write_text(f"{_RUNTIME} {{ global: cuda*; __cuda*; local: *; }};")

    flags = [f"-I{folder}", f"-I{_HERE / 'include'}", f"-isystem{include}"]
    sources = [*sorted(_HERE.glob("*.cpp")), *sorted(folder.glob("*.cpp"))]
    objects = {path.stem: path for path in compile_all(dict.fromkeys(sources, flags), folder)}
    link(folder / _DRIVER, *sorted(driver.glob("*.o")), objects.pop("exports"))
    (folder / "libcuda.so").symlink_to(_DRIVER)  # Triton links its launchers with -lcuda
    link(folder / _LIBRARIES, objects.pop("libraries"), objects.pop("succeeding"))
    versions = f"-Wl,--version-script={folder / 'versions'}"
    link(folder / _RUNTIME, *objects.values(), folder / _DRIVER, versions)


def _driver_functions(include: Path) -> list[str]:
    declared = re.findall(r"^\s*CUresult +(cu\w+)", gxx("-E", "-P", include / "cuda.h"), re.M)
    return sorted({name for name in declared if not _ALREADY_EXPORTED.fullmatch(name)})


def _export(symbol: str) -> str:
    """A symbol with a suffix such as ``_v2`` has the function's newest arguments."""
    name = re.sub(r"_v\d$", "", symbol)
    return f"EXPORT({symbol}, {name}, {12000 if name == symbol else 13000})\n"


def _undefined_symbols(libraries: list[Path]) -> list[str]:
    if not libraries:
        return []
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries])
    return sorted(set(re.findall(r" U (\w+)", listing.decode())))


def _weak(name: str, body: str) -> str:
    return f'extern "C" __attribute__((weak)) int {name}() {{ {body} }}\n'
