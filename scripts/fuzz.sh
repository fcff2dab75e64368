#!/usr/bin/env bash
# Fuzzes the readers with libFuzzer, AddressSanitizer and UndefinedBehaviorSanitizer, in build-fuzz/.
# usage: scripts/fuzz.sh SECONDS [READER...]   for that long each; all of them if none is named
#        scripts/fuzz.sh seeded                a fixed number of runs from a fixed seed
# It starts from the inputs that the tests leave in build/. Later runs go on from earlier ones.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build-fuzz

case ${1:-} in
seeded) length="-seed=1 -runs=4000" ;;
[1-9]*) length="-max_total_time=$1 -entropic_scale_per_exec_time=1" ;;
*)
    echo "usage: scripts/fuzz.sh SECONDS|seeded [READER...]" >&2
    exit 2
    ;;
esac
shift

scripts/setup.sh libcmocka-dev libonnx-testdata python3 clang libclang-rt-dev llvm
if [ ! -d build/tests/inputs ]; then
    scripts/test.sh -R 'test_(as_saved|limits|import|libai|diagnose|solve)[.]py'
fi
scripts/build.sh "$folder" --preset=fuzz -- fuzz_readers
python3 -B tests/fuzz/seeds.py build "$folder/corpus"

fuzz() {
    local log=$folder/$1.log
    # shellcheck disable=SC2086 # $length is several flags
    if ! SBP_FUZZ_READER=$1 "$folder/bin/fuzz_readers" $length -max_len=32768 -len_control=100 -timeout=60 \
        -rss_limit_mb=4096 -dict="$folder/corpus/$1.dict" -artifact_prefix="$folder/$1-" \
        "$folder/corpus/$1" >"$log" 2>&1; then
        grep -av '^#[0-9]' "$log" | tail -n 60
        echo "$1: FAILED. To run the input again: SBP_FUZZ_READER=$1 $folder/bin/fuzz_readers FILE"
        return 1
    fi
    echo "$1: $(tail -n 1 "$log")"
}
export -f fuzz
export folder length

[ $# -gt 0 ] || set -- "$folder"/corpus/*/
# shellcheck disable=SC2016 # it is for the inner shell
basename -a "$@" | xargs -n 1 -P "${SBP_FUZZ_JOBS:-$(nproc)}" bash -c 'fuzz "$0"'
