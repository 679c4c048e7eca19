#!/usr/bin/env bash
# check_libraries.sh PREFIX: fails if a program or a bundled library there needs a library that is
# neither bundled nor on every machine, or a symbol version that is too new.
set -euo pipefail
# shellcheck source=packaging/host.sh
source "$(dirname -- "$0")/host.sh"

prefix=${1:?name a folder with bin and $BUNDLE}
status=0

complain() {
  echo "${file#"$prefix"/} needs $*" >&2
  status=1
}

# Prints "LIBRARY" for each library that is needed, and "LIBRARY VERSION" for each symbol version.
needs() {
  objdump --private-headers "$1" | awk '
    $1 == "NEEDED" { print $2 }
    $1 == "required" { library = $3; sub(/:$/, "", library); next }
    library && NF == 4 { print library, $4 }'
}

# A version without a number, such as GLIBC_ABI_DT_RELR, cannot be judged and is refused.
is_old_enough() {
  local number=${1#*_} newest=${NEWEST[${1%%_*}]:-}
  [[ $number =~ ^[0-9.]+$ && -n $newest ]] &&
    printf '%s\n' "$number" "$newest" | sort --version-sort --check=quiet
}

shopt -s nullglob
files=("$prefix"/bin/* "$prefix/$BUNDLE"/*)
((${#files[@]} > 0)) || { echo "$prefix has no programs" >&2 && exit 1; }
for file in "${files[@]}"; do
  lines=$(needs "$file")
  while read -r library version; do
    if [[ ! $library =~ $HOST_LIBRARIES ]]; then
      [[ -n $version || -e $prefix/$BUNDLE/$library ]] || complain "$library, which is not bundled"
    elif [[ -n $version ]] && ! is_old_enough "$version"; then
      complain "$version of $library, which Ubuntu 22.04 lacks"
    fi
  done <<<"$lines"
done
exit $status
