#!/usr/bin/env bash
# Train on built-in data, from configs/demo.toml. Arguments override the config.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

exec python -m gpukernel train configs/demo.toml "$@"
