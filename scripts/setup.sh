#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing, as root or through sudo, and builds.
# usage: scripts/setup.sh [MORE_PACKAGES...]   SBP_CMAKE_FLAGS may hold options for cmake.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(gcc g++ libc6-dev make cmake pkg-config libyaml-dev libyajl-dev zlib1g-dev
    protobuf-c-compiler libprotobuf-c-dev libonnx-dev libexpat1-dev
    libopenmpi-dev openmpi-bin libopenblas-dev libsentencepiece-dev "$@")

install_missing() {
    local missing=() as_root=() package
    for package in "${packages[@]}"; do
        dpkg-query -W -f='${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ "${#missing[@]}" -gt 0 ] || return 0
    if [ "$(id -u)" -ne 0 ]; then
        if ! command -v sudo >/dev/null; then
            echo "There is no sudo. As root, run: apt-get install ${missing[*]}" >&2
            exit 1
        fi
        as_root=(sudo)
    fi
    echo "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

if command -v dpkg-query >/dev/null; then
    install_missing
else
    echo "This is not Debian or Ubuntu. Expecting the equivalents of: ${packages[*]}" >&2
fi

echo "Building in build/"
read -ra flags <<<"${SBP_CMAKE_FLAGS:-}"
cmake -S . -B build --log-level=NOTICE -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF \
    "${flags[@]}"
cmake --build build --parallel "$(nproc)"
