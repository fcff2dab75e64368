#!/usr/bin/env bash
# Checks formatting, and runs the linters and mypy, on all source, tests included.
# SBP_LINT_NODES is how far clang's analyzer follows the paths of one function.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh libcmocka-dev clang-format clang-tidy libomp-dev shellcheck python3-venv git
[ -x .venv/bin/pip ] || /usr/bin/python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check -r scripts/lint-requirements.txt

files() {
    git ls-files -z --cached --others --exclude-standard -- "$@"
}

files '*.c' '*.cc' '*.h' '*.cu' '*.cuh' | xargs -0 clang-format --dry-run --Werror
.venv/bin/python scripts/check_calls.py build
files '*.sh' .ci/run | xargs -0 shellcheck
.venv/bin/ruff format --check --quiet .
.venv/bin/ruff check --quiet .
.venv/bin/mypy
tidied=('*.c' '*.cc') # the kernels come with tests/fake_gpu/kernels/
if [ ! -e build/bin/libsbp_gpu.so ]; then
    echo "clang-tidy skips the GPU code, since CUDA and NCCL were not found."
    tidied+=(':!device/cuda' ':!comm/nccl' ':!tests/fake_gpu')
fi
depth=(-Xclang -analyzer-config -Xclang "max-nodes=${SBP_LINT_NODES:-225000}")
files "${tidied[@]}" | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build --quiet "${depth[@]/#/--extra-arg=}" \
    2> >(grep -v 'warnings\? generated' >&2)
echo "Lint is clean."
