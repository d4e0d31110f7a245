#!/usr/bin/env bash
# tidy.sh BUILD FILE
# Runs clang-tidy on one source file, and prints only if it objects.
set -euo pipefail

case $2 in
  # Headers are checked where they are included, and only NVRTC understands the PTX layer.
  *.h | src/device/ptx/*) exit 0 ;;
  # Kernels are read as the host model compiles them.
  *.cuh) flags=(-- -x c++ -std=c++20 -Wno-pragma-once-outside-header -Itests/model/include -Isrc -Itests) ;;
  *) flags=(-p "$1") ;;
esac

if ! report=$(clang-tidy --quiet "$2" "${flags[@]}" 2>&1); then
  echo "$report"
  exit 1
fi
