#!/usr/bin/env bash
# with-nvrtc.sh SPARSETILE VENV COMMAND...
# Runs the command. If `SPARSETILE info` finds no NVRTC, it first installs NVIDIA's wheel into VENV.
set -euo pipefail

info=$("$1" info)
venv=$2
shift 2

if [[ $info == *"NVRTC: none"* ]]; then
  if [[ $info == *"driver: 12."* ]]; then
    major=12 wheel=nvidia-cuda-nvrtc-cu12
  else
    major=13 wheel='nvidia-cuda-nvrtc==13.*'
  fi
  make --silent VENV="$venv" "$venv/bin/pip"
  "$venv/bin/python" -m pip install --quiet "$wheel"
  SPARSETILE_NVRTC=$(find "$(realpath "$venv")" -name "libnvrtc.so.$major" -print -quit)
  export SPARSETILE_NVRTC
fi
exec "$@"
