#!/usr/bin/env bash
# Installs a wheel with no compiler on PATH, and runs a PyTorch training script under `run --debug`.
# Usage: check_no_compiler.sh WHEEL PYTHON, where PYTHON lends its PyTorch to save the download.
set -euo pipefail
wheel=$(realpath "$1")
python=$("$2" -c 'import sys; print(sys.executable)')
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap '/bin/rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$root/tests/deploy/wheel_job.py" train.py
"$python" -m venv venv
lent=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')

unset CC CXX
export CUDA_VISIBLE_DEVICES= # the planted bug is in a CPU tensor
PATH=$scratch/venv/bin
pip install --quiet --only-binary :all: "$wheel"
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
echo "$lent" >"$packages/lent.pth" # it is searched after the wheel and its dependencies

plain=$(python train.py)
checked=$(arena-broker run --debug train.py)
[[ $checked == "$plain" ]] || { echo "the losses differ: $plain, $checked" >&2; exit 1; }

# With PYTHONPATH ignored, only the wheel's .pth file can bring this Python into the run.
status=0
arena-broker run --findings found.json python -E train.py --overrun || status=$?
[[ $status == 3 && $(<found.json) == *'"overrun"'*train.py* ]] ||
  { echo "the overrun was not found" >&2; exit 1; }
echo "the wheel works with no compiler"
