#!/usr/bin/env bash
# Builds the first release from git history, and tests it against this tree's broker and client.
#
#     tests/released/run.sh PYTHON [pytest's arguments]
set -euo pipefail
commit=3e197c4830606dc8e34b2bae734112f58481dcf9
python=$1
shift
cd "$(dirname "$0")/../.."
venv=$PWD/build/released/$("$python" -c 'import sys; print(sys.implementation.cache_tag)')

if [ ! -e "$venv/built" ]; then
  if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "This checkout's history lacks the released commit $commit, so nothing was tested." >&2
    echo "In a shallow clone, run: git fetch --unshallow" >&2
    exit 1
  fi
  rm -rf "$venv"
  "$python" -m venv --without-pip "$venv"
  mkdir "$venv/source"
  git archive "$commit" | tar -x -C "$venv/source"
  packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  site=$("$venv/bin/python" -c "$packages")
  # With no optimisation it builds several times faster.
  "$python" -m pip install --quiet --no-deps --target "$site" \
    --config-settings cmake.build-type=Unoptimised "$venv/source"
  # It borrows this environment's dependencies, which come after its own packages on the path.
  "$python" -c "$packages" >"$site/dependencies.pth"
  touch "$venv/built"
fi

RELEASED_PYTHON=$venv/bin/python exec "$python" -m pytest tests/released/across_versions.py "$@"
