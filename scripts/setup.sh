#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing, as root or through sudo, and builds.
# usage: scripts/setup.sh [--no-build] [MORE_PACKAGES...]   SBP_CMAKE_FLAGS may hold options for cmake.
set -euo pipefail
cd "$(dirname "$0")/.."

builds=yes
if [ "${1:-}" = --no-build ]; then
    builds=no
    shift
fi

scripts/install-packages.sh gcc g++ libc6-dev make ninja-build cmake pkg-config \
    libyaml-dev libyajl-dev zlib1g-dev protobuf-c-compiler libprotobuf-c-dev libonnx-dev libexpat1-dev \
    libopenmpi-dev openmpi-bin libarchive-dev libsentencepiece-dev \
    libpcre2-dev libutf8proc-dev "$@"
[ "$builds" = yes ] || exit 0

echo "Building in build/"
read -ra flags <<<"${SBP_CMAKE_FLAGS:-}"
scripts/build.sh build "${flags[@]}"
