#!/usr/bin/env bash
# Checks the diagnosis and the export against OneFlow 0.9.0, on 4 CPU ranks. It installs that first:
# about 4 GB, in build-oneflow/. Arguments go to unittest: scripts/check-oneflow.sh -k Export
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build-oneflow

scripts/setup.sh libcmocka-dev python3

# The last release needs Python 3.10, and loads CUDA's libraries even without a GPU.
if [ ! -x "$folder/bin/python" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "This needs micromamba, to get Python 3.10." >&2
        exit 1
    fi
    micromamba create -q -y -p "$folder" -c conda-forge python=3.10 >/dev/null
fi
install=("$folder/bin/python" -m pip install --quiet --disable-pip-version-check)
"${install[@]}" oneflow==0.9.0 'numpy<2'
"${install[@]}" --no-deps nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66

libraries=$folder/lib/python3.10/site-packages/nvidia
export LD_LIBRARY_PATH=$libraries/cudnn/lib:$libraries/cublas/lib PATH=$PWD/build/bin:$PATH
"$folder/bin/python" tests/frameworks/diagnosis/oneflow_cases.py -v "$@"
