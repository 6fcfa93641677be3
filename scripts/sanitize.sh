#!/usr/bin/env bash
# Runs tests against two instrumented builds. One has AddressSanitizer, UndefinedBehaviorSanitizer
# and the heap's invariants, and the other has ThreadSanitizer.
# The arguments are the Pythons of the CPU and CUDA test environments.
set -euo pipefail
cd "$(dirname "$0")/.."
cpu_python=$1 cuda_python=$2
out=$PWD/build/sanitize

packages() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Usage: environment NAME PYTHON SANITIZERS CHECKED
# Makes an environment with its own build of the project, and links to PYTHON's other packages.
environment() {
  local venv=$out/$1
  "$2" -m venv --clear --without-pip "$venv"
  "$2" -m pip --python "$venv/bin/python" install --quiet --no-deps . -Cinstall.strip=false \
    -Cbuild-dir="$out/cmake-$3" -Ccmake.define.ARENA_SANITIZE="$3" -Ccmake.define.ARENA_CHECKED="$4"
  find "$(packages "$2")" -mindepth 1 -maxdepth 1 ! -iname '*arena*' ! -name __pycache__ \
    -exec ln -s -t "$(packages "$venv/bin/python")" {} +
}

environment address "$cpu_python" address,undefined ON
environment address-cuda "$cuda_python" address,undefined ON
environment thread "$cpu_python" thread OFF
grep -q __asan_report "$out"/address/lib/*/site-packages/arena_core/_native*.so
grep -q __tsan_read "$out"/thread/lib/*/site-packages/arena_core/_native*.so

pytest=(-m pytest -q --capture=sys --timeout=600)
# A child that is forked while another thread holds the lock of GCC's sanitizer allocator waits
# for that lock for ever, so the tests that fork run only in `make test`.
chosen='not rpc and not ipc and not forked'
library() { g++ -print-file-name="lib$1.so"; }

# Python itself is not instrumented, so the runtimes must be loaded first. Its own allocator
# would hide errors in small objects, and what it keeps until exit would count as leaks.
asan=(env LD_PRELOAD="$(library asan) $(library stdc++)" PYTHONMALLOC=malloc
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:verify_asan_link_order=0
  UBSAN_OPTIONS=print_stacktrace=1)
"${asan[@]}" "$out/address/bin/python" "${pytest[@]}" -n 2 -k "$chosen" \
  tests/unit/core tests/contract tests/frameworks/numpy/test_numpy.py tests/frameworks/cpu/test_use.py
PATH=$out/address-cuda/bin:$PATH "${asan[@]}" scripts/with-standin python "${pytest[@]}" -n 2 \
  -k debug tests/frameworks/cuda/test_{captures,streams}.py

# ThreadSanitizer cannot see the locks inside gRPC or PyTorch, so it checks only this project's code.
# It needs a fixed address layout on recent kernels.
setarch -R env LD_PRELOAD="$(library tsan)" \
  TSAN_OPTIONS=ignore_noninstrumented_modules=1:allocator_may_return_null=1:die_after_fork=0:halt_on_error=1 \
  "$out/thread/bin/python" "${pytest[@]}" -k "$chosen and (concurrency or thread)" \
  tests/contract tests/frameworks/numpy/test_numpy.py tests/frameworks/cpu/test_use.py
