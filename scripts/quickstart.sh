#!/usr/bin/env bash
# Sets up and builds, plans an mT5 for eight GPUs, and pretrains a tiny T5 on text, on four CPU ranks.
set -euo pipefail
cd "$(dirname "$0")/.."

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

scripts/setup.sh
show build/bin/sbp plan configs/mt5_2x4.yaml
show scripts/mpirun.sh -n 4 build/bin/sbp train configs/t5_tiny.yaml --set parallel.mesh=2x2
