#!/usr/bin/env bash
# Runs the tests of kernels, training and reshards on this machine's GPUs, and the kernels under
# compute-sanitizer. Then it times reshards, calibrates, and times the mT5 step beside PyTorch.
# With one GPU, two ranks share it; that checks results, and those times mean nothing.
# usage: scripts/gpu-check.sh [BUILD_FOLDER]   Given a finished build, it installs and builds nothing.
# PYTHON names an interpreter that has torch, transformers and pyyaml, and SBP_BENCH_CONFIG another model.
set -euo pipefail
build=$(realpath "${1:-$(dirname "$0")/../build}")
cd "$(dirname "$0")/.."

gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ] && [ "$gpus" -gt 0 ]; then
    gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . || true)
fi
if [ "$gpus" -eq 0 ]; then
    echo "No GPU is visible. scripts/test.sh runs the same tests on a stand-in." >&2
    exit 2
fi
[ $# -gt 0 ] || scripts/setup.sh libcmocka-dev
if [ ! -e "$build/bin/libsbp_gpu.so" ] || [ ! -x "$build/tests/test_reshard" ]; then
    echo "$build lacks the GPU module or the tests: they need the CUDA Toolkit, NCCL and cmocka." >&2
    exit 2
fi
export SBP_GPU_MODULE=${SBP_GPU_MODULE:-$build/bin/libsbp_gpu.so}
nvidia-smi -L

ranks=$((gpus < 2 ? 2 : gpus > 8 ? 8 : gpus))
wrapper=()
if [ "$gpus" -eq 1 ]; then
    # NCCL lets two ranks use one GPU only if it takes them for two hosts.
    export NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo
    # shellcheck disable=SC2016 # each rank expands it
    wrapper=(sh -c 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"' sh)
fi

on_ranks() {
    local count=$1
    shift
    echo "== $count ranks: ${*#"$build/"}"
    scripts/mpirun.sh -n "$count" "${wrapper[@]}" "$@"
}

skipped=0
skip() {
    echo "== Skipped: $1"
    skipped=$((skipped + 1))
}

SBP_TEST_LARGE=1 on_ranks 1 "$build/tests/test_gpu_kernels" 1 nccl
for mesh in 1 2 2x2; do
    count=$((${mesh//x/*}))
    if [ "$count" -le "$ranks" ]; then
        on_ranks "$count" "$build/tests/test_training" "$mesh" nccl
    else
        skip "training on mesh $mesh needs $count GPUs"
    fi
done
sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer || true)
for tool in memcheck racecheck initcheck synccheck; do
    if [ -n "$sanitizer" ]; then
        on_ranks 1 "$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
            "$build/tests/test_gpu_kernels" 1 nccl
    else
        skip "$tool needs compute-sanitizer"
    fi
done
if [ -n "$sanitizer" ]; then
    on_ranks 1 "$sanitizer" --error-exitcode 1 --report-api-errors no \
        "$build/bin/sbp" train configs/t5_tiny.yaml --set device=cuda --set train.steps=2
fi

on_ranks "$ranks" "$build/tests/test_reshard" "$ranks" nccl
for mesh in 2 2x2 3x2 2x2x2; do
    count=$((${mesh//x/*}))
    if [ "$count" -le "$ranks" ]; then
        on_ranks "$count" "$build/tests/test_every_pair" "$mesh" nccl
    else
        skip "reshards on mesh $mesh need $count GPUs"
    fi
done
on_ranks 2 "$build/tests/test_large" 2 nccl

for ends in "S0 B" "P B" "P S0" "S0 S1"; do
    on_ranks "$ranks" "$build/bin/sbp" reshard --shape 2048,2048 --mesh "$ranks" \
        --from "${ends% *}" --to "${ends#* }" --run --transport nccl | grep -E '^(==|Measured)'
done
on_ranks "$ranks" "$build/bin/sbp" calibrate --transport nccl
echo "== The mT5 step"
"${PYTHON:-python3}" -c 'import torch, transformers, yaml' 2>/dev/null ||
    skip "timing PyTorch needs torch, transformers and pyyaml"
"${PYTHON:-python3}" bench/train_gpu.py --sbp "$build/bin/sbp" ${SBP_BENCH_CONFIG:+"$SBP_BENCH_CONFIG"}
echo "Passed, with $SBP_GPU_MODULE; $skipped checks were skipped."
