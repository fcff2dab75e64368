#!/usr/bin/env bash
# Installs those of the Debian or Ubuntu packages that are missing, as root or through sudo.
# usage: scripts/install-packages.sh PACKAGE...
set -euo pipefail

if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Expecting the equivalents of: $*" >&2
    exit 0
fi

missing=()
for package in "$@"; do
    dpkg-query -W -f='${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing+=("$package")
done
[ "${#missing[@]}" -gt 0 ] || exit 0

# Parts of .ci/run go side by side, and apt fails if another one runs.
apt=(flock --close "$0")
if [ "$(id -u)" -ne 0 ]; then
    if ! command -v sudo >/dev/null; then
        echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    apt+=(sudo)
fi
apt+=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
echo "Installing ${missing[*]}"
"${apt[@]}" update
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
