#!/usr/bin/env bash
# Usage: tests/deploy/run.sh PYTHON [PYTEST ARGUMENTS]
#
# Installs the outside tools under build/deploy, then runs the deployment tests. Those that start
# servers run in a network namespace that has only loopback.
set -euo pipefail

fail() {
  echo "test-deploy: $*" >&2
  exit 1
}

[[ $# -ge 1 ]] || fail "usage: $0 PYTHON [PYTEST ARGUMENTS]"
python=$("$1" -c 'import sys; print(sys.executable)')
shift
cd "$(dirname "$0")/../.."
tools=$PWD/build/deploy
export PATH=$tools/conda/bin:$tools/java/bin:$PATH:/usr/sbin:$tools/debian/usr/bin
mkdir -p "$tools"

have() {
  for program; do command -v "$program" >/dev/null || return 1; done
}

from_conda_forge() { # FOLDER PACKAGE...
  local folder=$tools/$1 installer
  shift
  installer=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "install micromamba, mamba or conda, or put these packages' programs on PATH: $*"
  rm -rf "$folder"
  "$installer" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
}

# Unpacked and not installed, which needs no root and starts no service.
promtool_from_debian() {
  have apt-get dpkg-deb || fail "there is no apt-get; put promtool on PATH"
  local state=$tools/apt
  local apt=(apt-get -qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache")
  mkdir -p "$state/lists/partial" "$state/cache"
  (cd "$state" && "${apt[@]}" update && "${apt[@]}" download "$@") ||
    fail "apt-get could not fetch '$*'; put promtool on PATH"
  for package in "$state"/*.deb; do dpkg-deb --extract "$package" "$tools/debian"; done
  rm -r "$state"
}

# Debian's Prometheus has no Kubernetes discovery, and conda-forge's has no promtool.
have kube-apiserver kubectl etcd grpcurl jq prometheus ||
  from_conda_forge conda 'kubernetes-server>=1.34' 'kubernetes-client>=1.34' etcd grpcurl jq prometheus
have java || from_conda_forge java openjdk=17
have promtool || promtool_from_debian prometheus
have promtool || promtool_from_debian promtool # some releases package it apart
have unshare ip systemd-analyze openssl ||
  fail "unshare, ip, systemd-analyze and openssl are needed: install util-linux iproute2 systemd openssl"
"$python" -m pip install --quiet --requirement tests/deploy/requirements.txt

isolate=(unshare --net)
[[ $EUID -eq 0 ]] || isolate+=(--user --map-root-user)
"${isolate[@]}" true || fail "cannot make a network namespace; allow user namespaces, or be root"

# The image's steps need the package index, so `make test-image` runs them.
exec "${isolate[@]}" sh -c 'ip link set lo up && exec "$@"' sh \
  "$python" -m pytest -o testpaths=tests/deploy --ignore tests/deploy/test_image.py "$@"
