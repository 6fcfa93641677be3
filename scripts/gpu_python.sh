#!/usr/bin/env bash
# Runs Python with this project installed beside the machine's own CUDA packages.
#
# GPU machines come with builds of PyTorch and CuPy that suit their driver, and are often offline.
# So the environment sees all that $PYTHON sees, and only what is missing is installed: from
# wheels/ if that folder exists, and otherwise from the package index.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
venv=.venv-gpu

cuda=$("$python" - <<'PY'
import ctypes, sys
try:
    driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
except OSError:
    sys.exit("There is no GPU here: the NVIDIA driver's libcuda.so.1 could not be loaded.")
if status := driver.cuInit(0):
    sys.exit(f"There is no usable GPU here: cuInit returned {status}.")
driver.cuDriverGetVersion(ctypes.byref(version))
print(min(version.value // 1000, 13))
PY
)

"$python" -m venv --without-pip "$venv"
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" - "$packages" <<'PY'
import pathlib, sys
packages, folders = pathlib.Path(sys.argv[1]), [each for each in sys.path if each]
(packages / "machine.pth").write_text("".join(f"{each}\n" for each in folders))

# CuPy and cuda-bindings look for NVIDIA's libraries in this environment's own site-packages, and
# not along sys.path. Each file gets a link of its own, so that pip never writes through one.
for link in list(packages.glob("nvidia/**/*")):
    if link.is_symlink():
        link.unlink()
for folder in map(pathlib.Path, folders):
    for file in folder.glob("nvidia/**/*"):
        link = packages / file.relative_to(folder)
        if file.is_file() and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
PY

install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
if [ -d wheels ]; then install+=(--no-index --find-links wheels); fi
lacks() { ! "$venv/bin/python" -c "import $1" 2>/dev/null; }
if lacks pip; then "$venv/bin/python" -m ensurepip >/dev/null; fi

wanted=(scikit-build-core nanobind pytest pytest-asyncio pytest-timeout hypothesis scikit-learn)
if lacks cuda.bindings; then wanted+=("cuda-bindings>=12.9,<14"); fi
if lacks cupy; then wanted+=("cupy-cuda${cuda}x[ctk]"); fi
if lacks torch; then wanted+=(torch); fi
if ! command -v cmake >/dev/null; then wanted+=(cmake ninja); fi
"${install[@]}" "${wanted[@]}"
PATH=$PWD/$venv/bin:$PATH "${install[@]}" --no-build-isolation -Cbuild-dir=build/gpu .

exec "$venv/bin/python" "$@"
