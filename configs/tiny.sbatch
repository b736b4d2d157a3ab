#!/bin/bash
# A tiny GPT with two ranks on each of four nodes. It needs no GPU and no data.
# sbatch configs/tiny.sbatch RUN_DIR [MORE FLAGS]
#SBATCH --job-name=tiny
#SBATCH --nodes=4
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
source configs/launch.sh 2>/dev/null || source "$(megatron-ntp files)/configs/launch.sh"

ntp_launch "${1:?give RUN_DIR}" --nproc-per-node 2 \
  --num-layers 2 --hidden-size 64 --num-attention-heads 4 \
  --seq-length 64 --max-position-embeddings 64 \
  --tensor-model-parallel-size 2 --use-distributed-optimizer \
  --micro-batch-size 2 --global-batch-size 16 --train-iters 100 --lr 1e-3 \
  --mock-data --tokenizer-type NullTokenizer --vocab-size 256 \
  --log-interval 5 --eval-iters 0 --eval-interval 1000 --save-interval 1000 \
  "${@:2}"
