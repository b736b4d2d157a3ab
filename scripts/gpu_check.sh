#!/usr/bin/env bash
# Run this on one node before a large job: it puts NTP through faults on that node's GPUs and software.
#   scripts/gpu_check.sh [PART]...     default: all parts, in at most 40 minutes
# Ranks share GPUs only if they outnumber them. Logs go to $OUT (default: gpu-check/). It changes no GPU setting.
# Without a network, first run `scripts/gpu_check.sh pack` elsewhere and bring wheels/ along.
set -uo pipefail
# This may be an installed copy, which cannot be written to.
out=$(realpath -m "${OUT:-gpu-check}") wheels=$PWD/wheels
[[ ${PYTHON:-} != */* ]] || PYTHON=$(realpath -s "$PYTHON")
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}

# The most telling first: name, limit in seconds, and what a pass shows.
parts=(
  "faults  360 A kill on a healthy and on a degraded replica ends on stock's curve"
  "regrow  240 A group shrinks, and regrows when its rank returns"
  "save    270 A kill in mid-save publishes nothing, and stock resumes"
  "hang    300 So does a hang"
  "error   300 So does a real illegal address"
  "traffic 360 A kill in a busy pipeline, and no GPU memory is left behind"
  "fp8     210 Default fp8 goes on through a fault, with its scales"
  "experts 210 Experts with grouped GEMM are spread over the survivors"
  "measure  90 Times a TP7 layer and a snapshot, and reads NVML (see its log)"
)
faults=(tests/jobs/test_nccl_faults.py -k 'in_a_step and kill')
hang=(tests/jobs/test_nccl_faults.py -k 'in_a_step and hang')
error=(tests/jobs/test_nccl_faults.py -k illegal_address)
traffic=(tests/jobs/test_nccl_faults.py -k heavy_traffic)
regrow=(tests/jobs/test_nccl_faults.py -k regrows)
save=(tests/jobs/test_nccl_faults.py -k 'mid_save and kill and not torch_dist')
fp8=(tests/jobs/test_transformer_engine.py -k unequal_deals)
experts=(tests/jobs/test_transformer_engine.py -k 'te_experts and grouped')

if [ "${1:-}" = pack ]; then
  wanted='megatron-core|nvidia-resiliency-ext|nvidia-ml-py|msgspec|beautifulsoup4|soupsieve|jinja2|markupsafe|prometheus_client|defusedxml|psutil|pyyaml|wrapt|pytest|pluggy|iniconfig|pygments|packaging|hypothesis|sortedcontainers|tensorboard|absl-py|protobuf'
  mapfile -t pins < <(grep -iE "^($wanted)==" requirements.txt)
  exec "$python" -m pip download --quiet --no-deps --dest "$wheels" "${pins[@]}"
fi
names=("${parts[@]%% *}")
for name in "$@"; do
  [[ " ${names[*]} " = *" $name "* ]] || { echo "unknown part $name: there are ${names[*]}" >&2; exit 2; }
done
[ $# -gt 0 ] || set -- "${names[@]}"

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
if [ -d "$wheels" ]; then
  # Behind the node's own packages, which are the ones that its job will run on.
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  for wheel in "$wheels"/*.whl; do "$python" -m zipfile -e "$wheel" "$site"; done
  PYTHONPATH+=:$("$python" -c 'import os, sys; print(os.pathsep.join(filter(None, sys.path)))'):$site
fi
"$python" -c 'import torch, sys; sys.exit(0 if torch.cuda.is_available() else "there is no GPU here")' || exit 2
"$python" -c 'import pytest, hypothesis, tensorboard' ||
  { echo "install pytest, hypothesis and tensorboard, or bring wheels/ along" >&2; exit 2; }
export MEGATRON_NTP_SHARE_GPUS=1 NVIDIA_TF32_OVERRIDE=0 NCCL_SOCKET_IFNAME=lo

run_part() {
  local command=(scripts/gpu_measure.py ${AS_ON_GPU:+--scale 32})
  if [ "$1" != measure ]; then
    local -n tests=$1
    command=(-m pytest -q -m "" --tb=short -p no:cacheprovider --basetemp "$out/$1" "${tests[@]}")
  fi
  # An interrupt lets pytest end the ranks that it has started.
  timeout --signal INT --kill-after 10 "$2" "$python" "${command[@]}" >"$out/$1.log" 2>&1
}

mkdir -p "$out"
status=0 table=$(printf '%-8s %-9s %7s  %s' part result seconds "what a pass shows")
for part in "${parts[@]}"; do
  read -r name limit meaning <<<"$part"
  [[ " $* " = *" $name "* ]] || continue
  echo "$name: at most $limit s" >&2
  started=$SECONDS
  run_part "$name" "$limit"
  case $? in
    0) tail -n 1 "$out/$name.log" | grep -q skipped && result=skipped || result=passed ;;
    124 | 137) result="TIMED OUT" status=1 ;;
    *) result=FAILED status=1 ;;
  esac
  table+=$(printf '\n%-8s %-9s %7d  %s' "$name" "$result" $((SECONDS - started)) "$meaning")
done
{
  "$python" scripts/gpu_versions.py 2>/dev/null
  echo "$table"
} | tee "$out/summary.txt"
echo "The logs are in $out." >&2
exit $status
