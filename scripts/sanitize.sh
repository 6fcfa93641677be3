#!/usr/bin/env bash
# Runs the core's tests, and the contract on the host, against a build with AddressSanitizer and
# UndefinedBehaviorSanitizer. The argument is the test environment's Python.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
venv=build/sanitize/venv

# An environment with its own build of the project, which borrows every other package.
"$python" -m venv --without-pip "$venv"
packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$python" -m pip --python "$venv/bin/python" install --quiet --no-deps --ignore-installed . \
  -Cbuild-dir=build/sanitize/cmake -Ccmake.define.ARENA_SANITIZE=ON -Cinstall.strip=false
packages "$python" >"$(packages "$venv/bin/python")/borrowed.pth"

# Python itself is not instrumented, so the runtimes must be loaded first. Its own allocator
# would hide errors in small objects, and what it keeps until exit would count as leaks.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
export LD_PRELOAD PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
native=$("$venv/bin/python" -c 'from arena_core import _native; print(_native.__file__)')
grep -q __asan_report "$native"
"$venv/bin/python" -m pytest -q --capture=sys --timeout=600 -k 'not cuda and not rpc' \
  tests/unit/core tests/contract
