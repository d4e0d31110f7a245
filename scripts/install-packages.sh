#!/usr/bin/env bash
# install-packages.sh PACKAGE...
# Installs those of the Debian packages that are missing. Where it may not, it names them and lets
# the build try: they may be there under other names, and CMake fetches the libraries it lacks.
set -euo pipefail

missing=()
for package in "$@"; do
  if [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]
  then
    missing+=("$package")
  fi
done
((${#missing[@]} > 0)) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
if ! command -v apt-get >/dev/null || ! "${as_root[@]}" true; then
  echo "Cannot install packages here. Assuming that you have: ${missing[*]}" >&2
  exit 0
fi

echo "Installing ${missing[*]}"
apt_get=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq)
"${apt_get[@]}" update || echo "Going on with the package lists that are here." >&2
"${apt_get[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
