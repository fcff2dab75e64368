#!/usr/bin/env bash
# Runs clang-tidy. usage: scripts/tidy.sh [FILE...]   all source, tests included, if none is named
# SBP_LINT_NODES is how far clang's analyzer follows the paths of one function.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh libcmocka-dev clang-tidy libomp-dev git

[ $# -gt 0 ] || set -- '*.c' '*.cc' # the kernels come with tests/fake_gpu/kernels/
if [ ! -e build/bin/libsbp_gpu.so ]; then
    echo "clang-tidy skips the GPU code, since CUDA and NCCL were not found."
    set -- "$@" ':!device/cuda' ':!comm/nccl' ':!tests/fake_gpu'
fi
depth=(-Xclang -analyzer-config -Xclang "max-nodes=${SBP_LINT_NODES:-225000}")
git ls-files -z --cached --others --exclude-standard -- "$@" |
    xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build --quiet "${depth[@]/#/--extra-arg=}" \
        2> >(grep -v 'warnings\? generated' >&2)
echo "clang-tidy is clean."
