#!/bin/bash
# A job in a container, under Slurm with pyxis and enroot. This script has not been run with pyxis.
# sbatch --nodes=N deploy/pyxis.sbatch IMAGE RUN_DIR pretrain_gpt.py FLAGS...
#
# IMAGE has Megatron and megatron-ntp. RUN_DIR is an absolute path on a shared file system. It is
# mounted with the current directory; name more in MOUNTS, such as /data:/data.
#SBATCH --job-name=megatron-ntp
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
# An image seldom has sbatch, with which the job would ask for another node.
: "${REPLACE_NODE=}"
source configs/launch.sh

image=${1:?give IMAGE} run_dir=${2:?give RUN_DIR}
mkdir -p "$run_dir"
# An image seldom has scontrol, with which `run` would find the first node's address.
MASTER_ADDR=$(hostname)
export MASTER_ADDR
srun_flags=(
  --container-image="$image"
  --container-mounts="$run_dir:$run_dir,$PWD:$PWD${MOUNTS:+,$MOUNTS}"
  --container-workdir="$PWD"
  --no-container-mount-home
)
ntp_launch "$run_dir" "${@:3}"
