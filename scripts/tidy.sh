#!/usr/bin/env bash
# tidy.sh BUILD JOBS
# Runs clang-tidy on all that BUILD compiles and on the kernels, and prints only what it objects to.
set -euo pipefail

check() {
  case $2 in
    # Kernels are read as the host model compiles them.
    *.cuh) flags=(-- -x c++ -std=c++20 -Wno-pragma-once-outside-header -DST_ARCH=90
      -Itests/model/include -Isrc -Itests) ;;
    *) flags=(-p "$1" --config-file=.clang-tidy) ;;
  esac
  # From version 22 it skips system headers, which halves its time.
  if ! report=$("${CLANG_TIDY:-clang-tidy-22}" --quiet "$2" "${flags[@]}" 2>&1); then
    echo "$report"
    return 1
  fi
}
export -f check

{
  sed -n 's/^ *"file": "\(.*\)",\?$/\1/p' "$1/compile_commands.json" |
    grep -v -e /_deps/ -e /embedded_sources.cpp | sort -u
  # Only NVRTC understands the PTX layer.
  git ls-files '*.cuh' 'tests/runtime/consumer/*.cpp' ':!src/device/ptx'
} | xargs -d '\n' -n 1 -P "$2" bash -c 'check "$@"' - "$1"
