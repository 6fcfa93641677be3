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
"$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' >"$packages/machine.pth"

install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
if [ -d wheels ]; then install+=(--no-index --find-links wheels); fi
lacks() { ! "$venv/bin/python" -c "import $1" 2>/dev/null; }

wanted=(scikit-build-core nanobind pytest pytest-asyncio pytest-timeout hypothesis scikit-learn)
if lacks cuda.bindings; then wanted+=("cuda-bindings==$cuda.*"); fi
if lacks cupy; then wanted+=("cupy-cuda${cuda}x[ctk]"); fi
if lacks torch; then wanted+=(torch); fi
if ! command -v cmake >/dev/null; then wanted+=(cmake ninja); fi
"${install[@]}" "${wanted[@]}"
PATH=$PWD/$venv/bin:$PATH "${install[@]}" --no-build-isolation -Cbuild-dir=build/gpu .

exec "$venv/bin/python" "$@"
