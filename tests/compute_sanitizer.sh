#!/usr/bin/env bash
# Usage: compute_sanitizer.sh TEST_PROGRAM TOOL...
# Runs GPU tests that reach each kind of kernel under those tools of compute-sanitizer, side by side.
# TESTS="*Gpu*" runs them all, which takes far longer.
set -euo pipefail

export program=$1
tools=("${@:2}")
filters=(
  'GpuTiles.Nvfp4*'
  'GpuTiles.Dense*:*.RoutedExpertsMayWorkInALatentSpace/Gpu'
  'GpuGroupedPlans.*Nvfp4'
  '*.ChainedCallsInOneWorkspace*/Gpu:*.StridedAndMisaligned*/Gpu:*.RunsAsTraced*/Gpu'
  '*.FollowsTheOneOrder*/Gpu:*.TakesAnyStrides/Gpu:*.DequantizesAnyLayout/Gpu:*.ConvertsScales*/Gpu'
)
if [[ -n ${TESTS:-} ]]; then filters=("$TESTS"); fi

check() {
  local output status=0
  output=$(compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 5 \
    "$program" --gtest_brief=1 --gtest_filter="$2" 2>&1) || status=1
  printf '%s on %s, after %d s:\n%s\n\n' "$1" "$2" "$SECONDS" "$output"
  # Without a GPU, the tests are skipped.
  [[ $status == 0 && $output != *"PASSED  ] 0 tests"* ]]
}
export -f check

# A plain run compiles the kernels once for all the tools.
printf -- '--gtest_filter=%s\n' "${filters[@]}" | xargs -P 0 -L 1 "$program" --gtest_brief=1
for tool in "${tools[@]}"; do printf "$tool %s\n" "${filters[@]}"; done |
  xargs -P 0 -L 1 bash -c 'check "$@"' check
