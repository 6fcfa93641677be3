#!/usr/bin/env bash
# Checks that the test extra and each CUDA extra can be installed beside the package index's own
# PyTorch. uv resolves them from metadata, so no wheel is downloaded. Usage: check_resolution.sh UV
set -euo pipefail
uv=$(realpath "$(command -v "$1")")
cd "$(dirname "$0")/.."

resolves() { # EXTRAS TORCH
  local pins
  echo "== .[$1] beside torch $2"
  pins=$("$uv" pip compile --quiet --system-certs --no-header --no-annotate pyproject.toml - \
    --python-platform x86_64-manylinux_2_28 --python "$(dirname "$uv")/python" \
    $(printf -- '--extra %s ' ${1//,/ }) <<<"torch==$2")
  # Only a CUDA build of PyTorch brings cuDNN. A CPU wheel would make this check prove nothing.
  grep -q '^nvidia-cudnn' <<<"$pins" || { echo "that was not a CUDA build of PyTorch" >&2; exit 1; }
}

for extra in cuda12 cuda13; do
  resolves "test,$extra" 2.13.0
  resolves "$extra" 2.14.1
done
