#!/bin/sh
# Usage: gpu-check.sh CHECKOUT RESULTS
#
# Runs `make gpu-check` in a copy of the checkout. RESULTS gets gpu-check.log, gpu-check.json if
# the check got that far, and last of all gpu-check.status, which holds the exit status.
set -eu
checkout=${1:?usage: gpu-check.sh CHECKOUT RESULTS}
results=${2:?usage: gpu-check.sh CHECKOUT RESULTS}
rm -f "$results/gpu-check.status" "$results/gpu-check.json"
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

status=0
{
  tar -C "$checkout" --anchored --exclude='./.venv*' --exclude=./build --exclude=./results -cf - . |
    tar -C "$copy" -xf - && make -C "$copy" gpu-check
} >"$results/gpu-check.log" 2>&1 || status=$?

if [ -f "$copy/results/gpu-check.json" ]; then
  cp "$copy/results/gpu-check.json" "$results/"
fi
echo "$status" >"$results/gpu-check.status.new"
mv "$results/gpu-check.status.new" "$results/gpu-check.status"
exit "$status"
