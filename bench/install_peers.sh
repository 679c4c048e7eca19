#!/usr/bin/env bash
# Installs the binary packages of each peer into a folder of its own under build/peers. Where that
# fails, NAME.failed says why, and the table repeats it. Only the missing ones are tried again.
set -uo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
peers=$root/build/peers
vllm=$root/build/vllm

VALKEY=valkey-server=9.1.0
MOONCAKE=mooncake-transfer-engine-non-cuda==0.3.13.post1
# What LMCache's server needs beyond vLLM's environment, whose torch is for the CPU.
LMCACHE=(
  lmcache==0.5.7.post1 aiofile==3.12.3 aiofiles==25.1.0 caio==0.12.12 importlib_metadata==8.7.1
  numpy==2.2.6 nvtx==0.2.17 opentelemetry-{api,proto,sdk}"==1.40.0"
  opentelemetry-exporter-otlp{,-proto-common,-proto-grpc,-proto-http}"==1.40.0"
  opentelemetry-{exporter-prometheus,semantic-conventions}"==0.61b0" prometheus_client==0.24.1
  protobuf==6.33.6 redis==8.2.1 sortedcontainers==2.4.0 zipp==4.1.2
)

refuse() {
  echo "$*"
  return 1
}

has_vllm() {
  [[ -x $vllm/bin/python ]] ||
    refuse "it needs vLLM's environment for the CPU, which \`tests/vllm/install.sh build/vllm\` builds"
}

# pip_install FOLDER ARGUMENT...
pip_install() { "$1/bin/python" -m pip install --quiet --disable-pip-version-check --only-binary :all: "${@:2}"; }

# shellcheck disable=SC2317 # install_peer calls these by name.
{
  install_vllm() { has_vllm && ln -s ../vllm "$1"; }

  install_lmcache() {
    has_vllm && "$vllm/bin/python" -m venv --without-pip --system-site-packages "$1" &&
      pip_install "$1" --no-deps "${LMCACHE[@]}" || return
    # LMCache imports NIXL after torch if vLLM's environment has it, and that order crashes.
    local packages=("$1"/lib/python3*/site-packages)
    echo 'raise ModuleNotFoundError("NIXL is hidden from LMCache", name="nixl")' >"${packages[0]}/nixl.py"
  }

  install_mooncake() { python3 -m venv "$1" && pip_install "$1" "$MOONCAKE"; }

  install_valkey() {
    command -v micromamba >/dev/null || refuse "it comes from conda-forge, and micromamba is not on PATH" ||
      return
    micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "$VALKEY"
  }
}

install_peer() {
  local folder=$peers/$1 wanted output
  wanted="$VALKEY $MOONCAKE ${LMCACHE[*]} $folder"
  if [[ -e $folder && -e $folder.stamp && $(<"$folder.stamp") == "$wanted" ]]; then return; fi
  echo "==> Installing the peer $1" >&2
  rm -rf "$folder" "$folder.failed" "$folder.stamp"
  if output=$("install_$1" "$folder" 2>&1); then
    echo "$wanted" >"$folder.stamp"
  else
    echo "$output" >&2
    tail -n 1 <<<"$output" >"$folder.failed"
  fi
}

mkdir -p "$peers"
for name in vllm lmcache mooncake valkey; do install_peer "$name"; done
