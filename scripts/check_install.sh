#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel built from the sdist and from a git URL,
# and runs the demo away from the checkout. The wheel is also tried under conda-forge's Python.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv venv
git clone --quiet "$root" source
venv/bin/pip install --quiet build
venv/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
"$root/scripts/check_conda.sh" dist/*.whl

for origin in "$(echo dist/*.whl)[demo]" "git+file://$root"; do
  echo "== $origin"
  venv/bin/pip install --quiet "$origin"
  venv/bin/arena-broker demo --device host
  venv/bin/arena-broker report "$root/tests/unit/client/tracing/version1.csv" -o report.html # needs its template
  venv/bin/pip uninstall --quiet --yes arena-broker
done
