#!/usr/bin/env bash
# Checks the Python package, the exports, the schema and the page against PyTorch, JAX, the training
# frameworks and Chromium. It installs them first: about 6 GB, in build-frameworks/.
# Arguments go to unittest: scripts/check-frameworks.sh -k Jax
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build-frameworks

scripts/setup.sh libcmocka-dev python3-venv chromium chromium-driver fonts-dejavu-core

# Megatron-LM needs Python 3.12.
if [ ! -x "$folder/venv/bin/python" ]; then
    python=python3
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
        if ! command -v micromamba >/dev/null; then
            echo "This needs python3 to be 3.12 or later, or micromamba to get one." >&2
            exit 1
        fi
        micromamba create -q -y -p "$folder/python" -c conda-forge python=3.12 >/dev/null
        python=$folder/python/bin/python
    fi
    "$python" -m venv "$folder/venv"
fi
export VIRTUAL_ENV=$folder/venv PATH=$folder/venv/bin:$PATH PYTHONPYCACHEPREFIX=$folder/bytecode
export OMP_WAIT_POLICY=passive # threads that spin waste the cores that other checks share
unset PYTHONDONTWRITEBYTECODE
pip install --quiet --disable-pip-version-check uv
uv pip install --quiet --system-certs -r tests/frameworks/requirements.txt

# torchtitan wants an older huggingface_hub than transformers does. The two share PyTorch's files.
uv venv --quiet --allow-existing --python "$folder/venv/bin/python" "$folder/titan"
uv pip install --quiet --system-certs --python "$folder/titan" -r tests/frameworks/titan.txt
export SBP_TITAN_PYTHON=$folder/titan/bin/python

# The package and the command are those of build/. scripts/check-packages.sh checks pip's.
rm -rf "$folder/site"
mkdir "$folder/site"
cp -rs "$PWD/python/sbp" "$folder/site"
ln -s "$PWD/build/lib/libsbp.so" "$folder/site/sbp"
export PYTHONPATH=$folder/site PATH=$PWD/build/bin:$PATH

python -m unittest discover -v -s tests/frameworks "$@"
