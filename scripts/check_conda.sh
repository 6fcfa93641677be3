#!/usr/bin/env bash
# Runs a smoke test under conda-forge's Python, which lacks several of the Linux calls that other
# builds have. Usage: check_conda.sh WHEEL, where WHEEL was built for $PYTHON's version.
set -euo pipefail
wheel=$(realpath "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

installer=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "check_conda.sh: install micromamba, mamba or conda" >&2
  exit 1
}
version=$("${PYTHON:-python3}" -c 'import sysconfig; print(sysconfig.get_python_version())')
"$installer" create --yes --quiet --prefix "$scratch/env" --override-channels \
  --channel conda-forge "python=$version" pip
env/bin/python -m pip install --quiet "$wheel"
env/bin/python "$root/tests/deploy/smoke.py"
