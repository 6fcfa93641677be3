#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel built from the sdist and from a git URL,
# and runs the demo away from the checkout. The wheel is also tried under conda-forge's Python,
# and with no compiler. Usage: check_install.sh PYTHON, where PYTHON has PyTorch.
set -euo pipefail
PYTHON=$("$1" -c 'import sys; print(sys.executable)')
export PYTHON
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$PYTHON" -m venv venv
git clone --quiet "$root" source
version=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_python_version())')
source/scripts/build_wheels.sh dist "$version"
rm -rf source
"$root/scripts/check_no_compiler.sh" dist/*.whl "$PYTHON"
"$root/scripts/check_conda.sh" dist/*.whl

for origin in "$(echo dist/*.whl)[demo]" "git+file://$root"; do
  echo "== $origin"
  venv/bin/pip install --quiet "$origin"
  venv/bin/arena-broker demo --device host
  venv/bin/arena-broker report "$root/tests/unit/client/tracing/version1.csv" -o report.html # needs its template
  venv/bin/pip uninstall --quiet --yes arena-broker
done
