#!/usr/bin/env bash
# Writes the Python stubs for proto/arena/v1 into the folder given, or into proto/arena_proto.
#
# Stubs load on any protobuf at least as new as their generator, so the generator is an old one,
# in an environment of its own.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
target=${1:-$root/proto/arena_proto}
tools=$root/.venv-stubs

if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
fi

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
protoc() { PATH=$tools/bin:$PATH python -m grpc_tools.protoc -I "$root/proto" "$@"; }
protoc --python_out="$scratch" --mypy_out=quiet:"$scratch" arena/v1/arena.proto arena/v1/link.proto
protoc --grpc_python_out="$scratch" arena/v1/arena.proto
sed -i -E 's/^from arena\.v1 import/from arena_proto import/; s/arena\.v1\.(\w+_pb2)/arena_proto.\1/' \
  "$scratch"/arena/v1/*
cp "$scratch"/arena/v1/* "$target"
