#!/usr/bin/env bash
# pack.sh [FOLDER]: packs the parts of the GPU bundle into FOLDER, by default build/gpu-bundle.
# `./dev gpu-bundle` builds and installs what this needs, and then runs it.
#
# The programs come from $KVLOFT_BIN_DIR, vLLM's wheel from $KVLOFT_VLLM_DIR, and the packages that
# the other machine lacks from the pip of $PYTHON. Each of these has its default in build.
set -euo pipefail

LIMIT_MIB=56
PARTS=(driver speed vllm)
PROGRAMS=(kvloft cuda_test cuda_faults_test cuda_test_engine)
PYTHON_VERSION=3.12
# What the scheduled tests import through vLLM, beyond what gpu-bundle.md asks of the machine.
VLLM_PACKAGES=(
  annotated-types apache-tvm-ffi blake3 cachetools cbor2 compressed-tensors dill llguidance loguru
  msgspec pybase64 pydantic pydantic-core pyzmq typing-extensions typing-inspection xgrammar
)

bundle=$(realpath -m "${1:-$(dirname "$0")/../../../build/gpu-bundle}")
cd "$(dirname "$0")/../../.."
bin=${KVLOFT_BIN_DIR:-build/bin}
vllm=${KVLOFT_VLLM_DIR:-build/vllm-$(sed -n 's/^NEWEST=//p' tests/vllm/scheduled/run.sh)}
python=${PYTHON:-build/venv/bin/python}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
common=$work/common
umask 022

# The other machine's glibc may be older, so each program starts through our own loader. The
# driver's library is then loaded against our glibc, and needs its other parts too.
copy_libraries() {
  local loader libc part
  loader=$(ldd "$bin/kvloft" | awk '$1 ~ /^\// { print $1 }')
  libc=$(ldd "$bin/kvloft" | awk '$1 == "libc.so.6" { print $3 }')
  cp -L "$loader" "$common/lib/ld.so"
  for part in libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1; do
    cp -L "$(dirname "$libc")/$part" "$common/lib"
  done
  ldd "$common"/libexec/* "$common/bin/cuda-stand-in/libcuda.so.1" |
    awk '$2 == "=>" { print $3 }' | sort -u | xargs cp -L -t "$common/lib"
}

write_launcher() {
  cat >"$1" <<'END'
#!/bin/sh
root=${0%/*}/..
exec "$root/lib/ld.so" --library-path "$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
  --argv0 "$0" "$root/libexec/${0##*/}" "$@"
END
  chmod +x "$1"
}

copy_programs() {
  local file
  mkdir -p "$common"/{bin/cuda-stand-in,lib,libexec}
  for file in "${PROGRAMS[@]}"; do
    strip -o "$common/libexec/$file" "$bin/$file"
    write_launcher "$common/bin/$file"
  done
  for file in cuda-stand-in/libcuda.so.1 libslow_storage.so; do
    strip -o "$common/bin/$file" "$bin/$file"
  done
  copy_libraries
}

# copy_files FROM TO FIND_ARGUMENT...: copies the files that find selects in FROM.
copy_files() {
  mkdir -p "$2"
  (cd "$1" && find "${@:3}" -type f -print0 | xargs -0 cp --parents -t "$2")
}

# install_packages FOLDER NAME...: for the other machine, at the versions of the engine tests.
install_packages() {
  local name pins=() platforms=()
  for name in "${@:2}"; do pins+=("$(grep -oP "(?<= )$name==\S+" tests/vllm/install.sh)"); done
  for name in 2014 _2_{17..35}; do platforms+=(--platform "manylinux${name}_$(uname -m)"); done
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --no-deps --no-compile \
    --only-binary=:all: --python-version "$PYTHON_VERSION" "${platforms[@]}" \
    --target "$1" "${pins[@]}"
}

copy_programs
copy_files . "$common" pyproject.toml tests/*.py tests/cuda tests/vllm \
  \( -name '*.py' -o -name '*.json' -o -name '*.toml' \)
copy_files client/python "$common/packages" kvloft -name '*.py'
install_packages "$common/packages" protobuf
tar -czf "$work/common.tar.gz" -C "$common" .

# vLLM's kernels and its tuning for them stay behind.
copy_files "$vllm" "$work/vllm/vllm-packages" . \( -name '*.py' -o -path '*.dist-info/*' \)
install_packages "$work/vllm/vllm-packages" "${VLLM_PACKAGES[@]}"
tar -czf "$work/vllm.tar.gz" -C "$work/vllm" .

for part in "${PARTS[@]}"; do
  rm -rf "${bundle:?}/$part"
  mkdir -p "$bundle/$part"
  echo "$part" >"$bundle/$part/part"
  cp tests/cuda/bundle/run.sh "$work/common.tar.gz" "$bundle/$part"
  if [[ $part == vllm ]]; then cp "$work/vllm.tar.gz" "$bundle/$part"; fi
  size_bytes=$(du -sb "$bundle/$part" | cut -f1)
  echo "$bundle/$part has $((size_bytes >> 20)) MiB"
  if ((size_bytes >= LIMIT_MIB << 20)); then
    echo "pack.sh: a part must stay under $LIMIT_MIB MiB" >&2
    exit 1
  fi
done
echo "Copy a part to a machine with a GPU, and run its run.sh."
