#!/usr/bin/env bash
# Train on built-in data, from configs/demo.toml, which arguments override. Then time a kernel
# beside its explicit feature maps, from configs/compare.toml.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

python -m gpukernel train configs/demo.toml "$@"
echo
exec python -m gpukernel compare configs/compare.toml --quiet
