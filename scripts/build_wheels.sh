#!/usr/bin/env bash
# Builds the sdist, and from it a manylinux wheel for each version of Python, with no container.
# Usage: build_wheels.sh FOLDER VERSION...
#
# The tools come from conda-forge. auditwheel refuses a wheel that needs more than the tag allows.
set -euo pipefail
[[ $# -ge 2 ]] || { echo "usage: $0 FOLDER VERSION..." >&2; exit 2; }
out=$(realpath -m "$1")
shift
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

installer=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "build_wheels.sh: install micromamba, mamba or conda" >&2
  exit 1
}
create() { # FOLDER PACKAGE...
  "$installer" create --yes --quiet --override-channels --channel conda-forge \
    --prefix "$scratch/$1" "${@:2}"
}

# The module must share PyTorch's libstdc++, so it cannot bring its own. A later compiler or
# library than these would make it need a newer one than systems with glibc 2.28 have.
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
create gcc "gxx_impl_$platform=10" libstdcxx-ng=10 "sysroot_$platform=2.28"
rm gcc/lib/gcc/*/*/specs # it would make the module search this temporary folder for libraries
export CXX=$scratch/gcc/bin/$machine-conda-linux-gnu-g++

for version; do
  create "$version" "python=$version" pip
  (
    PATH=$scratch/$version/bin:$PATH
    python -m pip install --quiet auditwheel build patchelf
    python -m build --outdir "built-$version" "$root" >build.log 2>&1 || { cat build.log; exit 1; }
    auditwheel repair --only-plat --plat "manylinux_2_28_$machine" --wheel-dir "$out" \
      "built-$version"/*.whl
  )
  cp "built-$version"/*.tar.gz "$out"
done
