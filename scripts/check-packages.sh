#!/usr/bin/env bash
# Installs sbp in each way that a user can, outside the checkout, and plans the mT5 example with it.
# The Debian package is unpacked; with --install, as root, it is installed and removed again.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD

scripts/setup.sh libcmocka-dev python3-venv git dpkg-dev file man-db
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export PIP_DISABLE_PIP_VERSION_CHECK=1 SBP_STAGE_SECONDS=1800 OMP_WAIT_POLICY=passive
build/bin/sbp plan configs/mt5_2x4.yaml >"$work/expected"

# A repository of the working tree. It is deleted before anything that was built from it runs.
mkdir "$work/source"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$work/source"
cp -r tests/packages examples/plan_config.c "$work"
cd "$work"
git -C source init -q
git -C source add .
git -C source -c user.name=sbp -c user.email=sbp@localhost commit -q -m source

quietly() {
    "$@" >log 2>&1 || { cat log >&2 && return 1; }
}

plans() {
    echo "== $1"
    shift
    "$@" >planned
    cmp planned expected
}

build_project() {
    quietly cmake -S packages -B "$1" "-DEXAMPLE=$work/plan_config.c" "${@:2}"
    quietly cmake --build "$1"
}

for way in wheel git; do
    /usr/bin/python3 -m venv "$way"
done
quietly wheel/bin/pip wheel ./source -w wheels
quietly wheel/bin/pip install --no-index wheels/sbp-*.whl
diff -r -x __pycache__ -x libsbp.so source/python/sbp wheel/lib/*/site-packages/sbp
# The same build as the wheel's, so it need not be optimised again.
quietly env CMAKE_ARGS=-DCMAKE_C_FLAGS_RELEASE=-O0 git/bin/pip install "git+file://$work/source"
build_project fetching "-DREPOSITORY=file://$work/source" -DSBP_WERROR=ON
rm -rf source
quietly cmake --install "$root/build" --prefix "$work/first"
mv first moved
quietly cpack --config "$root/build/CPackConfig.cmake" -B "$work/debs"

for way in wheel git; do
    config=$way/share/sbp/configs/mt5_2x4.yaml
    plans "pip, from $way: the command" "$way/bin/sbp" plan "$config"
    plans "pip, from $way: the package" "$way/bin/python" -c "import sbp; print(sbp.plan('$config'), end='')"
done
ldd wheel/bin/sbp wheel/lib/*/site-packages/sbp/libsbp.so >needed
if grep -E 'mpi|cuda' needed; then exit 1; fi

config=moved/share/sbp/configs/mt5_2x4.yaml
plans "FetchContent" fetching/plan_config "$config"
plans "cmake --install, moved" moved/bin/sbp plan "$config"
build_project finding "-DCMAKE_PREFIX_PATH=$work/moved"
plans "find_package, from C" finding/plan_config "$config"
plans "find_package, from C++, with sbp::run" finding/plan_in_cxx "$config"
PKG_CONFIG_PATH=$(dirname "$(find "$work/moved" -name sbp.pc)")
export PKG_CONFIG_PATH
libraries=$(pkg-config --variable=libdir sbp)
read -ra flags < <(pkg-config --cflags --libs sbp)
cc plan_config.c "${flags[@]}" "-Wl,-rpath,$libraries" -o plan_config
plans "pkg-config" ./plan_config "$config"

echo "== The libraries export the headers' functions, and nothing else"
exports_just() {
    local library=$libraries/$1.so
    shift
    readelf -d "$library" | grep "SONAME.*\[${library##*/}.0\]" >/dev/null
    diff <(nm -D --defined-only -j "$library" | sort) \
        <(cat "$@" | tr '\n' ' ' | grep -oP 'SBP_API [^;(#]*?\Ksbp_\w+(?=\()' | sort)
}
mapfile -t planning < <(find moved/include -name '*.h' ! -name run.h)
exports_just libsbp "${planning[@]}"
exports_just libsbp_run moved/include/sbp/*.h

dpkg-deb -f debs/sbp_*.deb Depends | grep libyaml >/dev/null
if [ "${1:-}" = --install ]; then
    trap 'rm -rf "$work"; dpkg --purge sbp >/dev/null' EXIT
    quietly apt-get install -y --no-install-recommends ./debs/sbp_*.deb
    prefix=/usr
else
    dpkg-deb -x debs/sbp_*.deb unpacked
    prefix=$work/unpacked/usr
fi
plans "the Debian package" "$prefix/bin/sbp" plan "$prefix/share/sbp/configs/mt5_2x4.yaml"
"$prefix/bin/sbp" --help | grep "are in $prefix/share/sbp" >/dev/null
quietly "$prefix/bin/sbp" train "$prefix/share/sbp/configs/t5_tiny.yaml" --set train.steps=1
man --warnings -M moved/share/man sbp 2>warnings | grep 'sbp export' >/dev/null
[ ! -s warnings ] || { cat warnings >&2 && exit 1; }

if [ -e "$root/build/bin/libsbp_gpu.so" ]; then
    echo "== The archive of the GPU check, on the stand-in"
    archive=$("$root/scripts/gpu-check.sh" --pack --build "$root/build" -o check.tar.gz)
    [ "$(stat -c %s "$archive")" -lt $((40 << 20)) ]
    mkdir "any folder" loaded
    tar -xzf "$archive" -C "any folder"
    check=("any folder/sbp-gpu-check/scripts/gpu-check.sh" --stand-in)
    quietly env LD_DEBUG=files "LD_DEBUG_OUTPUT=$work/loaded/by" "${check[@]}"
    [ "$(grep -cE '^(step|benchmark|kernels|nccl) +passed' gpu-check.txt)" -eq 4 ]
    grep -rh 'calling init:' loaded | grep -E 'mpi|open-|pmix|hwloc|mca_|blas|yaml|yajl|cmocka|fake_gpu' >libraries
    if grep -v 'any folder/' libraries; then exit 1; fi
    if SBP_BENCH_CONFIG=missing.yaml "${check[@]}" step nccl >log; then exit 1; fi
    grep -A1 '^step  *FAILED' gpu-check-2.txt | grep '^nccl  *passed' >/dev/null

    echo "== CMake finds pip's NCCL"
    pip_nccl=$(echo "$work"/git/lib/*/site-packages)/nvidia/nccl
    mkdir -p "$pip_nccl"/{include,lib} nccl
    echo ncclCommSplit >"$pip_nccl/include/nccl.h"
    touch "$pip_nccl/lib/libnccl.so.2"
    printf '%s\n' 'cmake_minimum_required(VERSION 3.18)' 'project(nccl NONE)' \
        "include(\"$root/cmake/nccl.cmake\")" >nccl/CMakeLists.txt
    quietly env -u NCCL_ROOT cmake -S nccl -B nccl/build -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF \
        -DCMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH=OFF "-DCMAKE_MAKE_PROGRAM=$(command -v make)" \
        "-DPython3_EXECUTABLE=$work/git/bin/python"
    grep -xF "NCCL_LIBRARY:FILEPATH=$pip_nccl/lib/libnccl.so.2" nccl/build/CMakeCache.txt >/dev/null
fi
echo "All packages work."
