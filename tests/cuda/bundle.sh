#!/usr/bin/env bash
# Packs the GPU checks into build/gpu-bundle, for a machine that has only an NVIDIA driver, Python,
# torch and grpcio. `./dev gpu-bundle` installs what this needs and then runs it.
set -euo pipefail

LIMIT_MIB=50
PROGRAMS=(kvloft cuda_test cuda_faults_test cuda_test_engine)

cd "$(dirname "$0")/../.."
bundle=build/gpu-bundle

# The other machine's glibc may be older, so each program starts through our own loader. The
# driver's library is then loaded against our glibc, and needs its other parts too.
copy_libraries() {
  local loader libc part
  loader=$(ldd build/bin/kvloft | awk '$1 ~ /^\// { print $1 }')
  libc=$(ldd build/bin/kvloft | awk '$1 == "libc.so.6" { print $3 }')
  cp -L "$loader" "$bundle/lib/ld.so"
  for part in libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1; do
    cp -L "$(dirname "$libc")/$part" "$bundle/lib"
  done
  ldd "$bundle"/libexec/* "$bundle/bin/cuda-stand-in/libcuda.so.1" |
    awk '$2 == "=>" { print $3 }' | sort -u | xargs cp -L -t "$bundle/lib"
}

write_launcher() {
  cat >"$1" <<'END'
#!/bin/sh
root=$(dirname "$0")/..
exec "$root/lib/ld.so" --library-path "$root/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" \
  --argv0 "$0" "$root/libexec/${0##*/}" "$@"
END
  chmod +x "$1"
}

# Protobuf goes along in its pure-Python form, which suits any interpreter.
copy_python() {
  local protobuf
  protobuf=$(build/venv/bin/python -c 'import google.protobuf as p; print(p.__path__[0])')
  cp -rL "$protobuf" "$bundle/python/google/"
  cp -r client/python/kvloft tests/daemon.py tests/cuda/{*_round_trip,gpu_bench}.py "$bundle/python/"
  find "$bundle/python" -name __pycache__ -prune -exec rm -r {} +
}

cmake --build build --target "${PROGRAMS[@]}" cuda_stand_in
rm -rf "$bundle"
mkdir -p "$bundle"/{bin/cuda-stand-in,lib,libexec,python/google}
for program in "${PROGRAMS[@]}"; do
  strip -o "$bundle/libexec/$program" "build/bin/$program"
  write_launcher "$bundle/bin/$program"
done
strip -o "$bundle/bin/cuda-stand-in/libcuda.so.1" build/bin/cuda-stand-in/libcuda.so.1
copy_libraries
copy_python
cp tests/cuda/run_bundle.sh "$bundle/run.sh"

size_bytes=$(du -sb "$bundle" | cut -f1)
if ((size_bytes >= LIMIT_MIB << 20)); then
  echo "$bundle has $((size_bytes >> 20)) MiB, but must stay under $LIMIT_MIB. The largest files:" >&2
  du -a "$bundle"/lib/* "$bundle"/libexec/* | sort -rn | sed -n 1,5p >&2
  exit 1
fi
echo "$bundle has $((size_bytes >> 20)) MiB. Copy it to a machine with a GPU and run its run.sh."
