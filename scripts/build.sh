#!/usr/bin/env bash
# Configures and builds, and prints only what CMake leaves out, warnings and errors.
# usage: scripts/build.sh FOLDER [OPTIONS_FOR_CMAKE...] [-- TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1 options=()
shift
while [ $# -gt 0 ] && [ "$1" != -- ]; do
    options+=("$1")
    shift
done
targets=("${@:2}")

# Only a new folder heeds this. Ninja keeps the cores busy across targets, and make does not.
if command -v ninja >/dev/null; then
    export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
fi
export NINJA_STATUS='[ninja] '

mkdir -p "$folder"
exec 9<"$folder"
flock 9 # parts of .ci/run go side by side
cmake -S . -B "$folder" --log-level=NOTICE "${options[@]}"
cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]:-all}" |
    sed -uE '/^(\[(ninja|[ 0-9]+%)\] |ninja: no work)/d' # lines of progress
