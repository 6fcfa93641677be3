#!/usr/bin/env bash
# Fails if the committed stubs are not what the .proto files generate.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
fresh=$(mktemp -d)
trap 'rm -r "$fresh"' EXIT

"$root/scripts/generate_stubs.sh" "$fresh"
for stub in "$fresh"/*; do
  cmp "$stub" "$root/proto/arena_proto/$(basename "$stub")" || {
    echo "The stubs are out of date: run 'make stubs'." >&2
    exit 1
  }
done
