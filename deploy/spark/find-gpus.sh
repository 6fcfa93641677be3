#!/bin/sh
# A Spark resource discovery script that names GPUs by UUID. Numbers would not do: nvidia-smi's
# differ from CUDA's under CUDA_VISIBLE_DEVICES, and on nodes with several kinds of GPU.
set -eu
uuids=$(nvidia-smi --query-gpu=uuid --format=csv,noheader)
addresses=$(echo "$uuids" | sed 's/.\{1,\}/"&"/' | paste -s -d , -)
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
