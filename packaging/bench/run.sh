#!/usr/bin/env bash
# Runs the benchmark that `make bench-programs` built. docs/building.md has its cases and variables.
set -euo pipefail
# shellcheck source=packaging/common.sh
source "$(dirname "$0")/../common.sh"
[[ -x $bin/bench ]] || fail "$bin has no bench; run make bench-programs, or set LLMD_BIN."
exec "$bin/bench" "$@"
