#!/usr/bin/env bash
# Trains a Megatron-LM checkout or fork in place, on its own megatron/ and pretrain_gpt.py, through
# kills, saves and a return, against stock's curve. It compiles the checkout's dataset helpers.
set -euo pipefail
[ -f "${1:-}/pretrain_gpt.py" ] && [ -d "$1/megatron" ] ||
  { echo "usage: $0 MEGATRON_LM_DIR [PYTEST FLAGS]" >&2; exit 2; }
MEGATRON_LM=$(realpath "$1")
export MEGATRON_LM
cd "$(dirname "$0")/.."
.venv/bin/python -m pytest tests/jobs -m "" -k "megatron_lms or a_checkout" "${@:2}"
