#!/usr/bin/env bash
# Creates .venv with the tested versions of everything. $PYTHON chooses the interpreter.
# With the argument newest-torch, adds that release, and what else only the longer tests need, to a .venv that is there.
set -euo pipefail
cd "$(dirname "$0")/.."

find_python() {
  local candidate
  for candidate in ${PYTHON:-} python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python \
    python3.13 python3; do
    if "$candidate" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

if [ ! -x .venv/bin/python ]; then
  if python=$(find_python); then
    "$python" -m venv .venv
  elif command -v uv >/dev/null; then
    uv venv --seed --python 3.12 .venv
  elif conda=$(command -v micromamba mamba conda | head -n 1) && [ -n "$conda" ]; then
    "$conda" create -y -p "$PWD/.venv" -c conda-forge python=3.12 pip
  else
    echo "megatron-core needs Python 3.12 or newer. Install it, or uv, or set PYTHON to its path." >&2
    exit 1
  fi
fi

install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }
# Another tested release, which tests put on PYTHONPATH.
other() { install --no-deps --upgrade --target ".venv/other/$1" "${@:2}"; }

if [ "${1:-}" = newest-torch ]; then
  rm -rf .venv/other/torch-newest
  other torch-newest --no-compile -r requirements-newest-torch.txt
  # The Python of the two packages that the stand-ins for Mamba and the delta-net are compared with.
  MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE \
    other mixers --no-compile --no-build-isolation mamba-ssm==2.3.1 fla-core==0.5.2
  exit
fi

install -r requirements.txt
install --no-deps --editable .

other megatron-0.19 megatron-core==0.19.2
other megatron-0.20 megatron-core==0.20.1
# Apart, since Megatron imports it in every process that can.
other wandb -r tests/jobs/requirements-wandb.txt
# NVRx 0.7.1 is built for glibc 2.39; the parts that Megatron and NTP use are pure Python, so any
# glibc will do here.
other nvrx-0.7 --only-binary=:all: --platform "manylinux_2_39_$(uname -m)" nvidia-resiliency-ext==0.7.1
# Two that each lay out NVML's fabric information in another way than the pinned one.
other nvml-12.575.51 nvidia-ml-py==12.575.51
other nvml-13.590.48 nvidia-ml-py==13.590.48
