#!/bin/bash
# GPT-3 175B on 1,024 GPUs. MORE FLAGS name your data and tokenizer.
# sbatch configs/gpt3-175b.sbatch RUN_DIR pretrain_gpt.py [MORE FLAGS]
#SBATCH --job-name=gpt3-175b
#SBATCH --nodes=128
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
source configs/launch.sh 2>/dev/null || source "$(megatron-ntp files)/configs/launch.sh"

ntp_launch "${1:?give RUN_DIR}" "${2:?give the path of pretrain_gpt.py}" \
  --num-layers 96 --hidden-size 12288 --num-attention-heads 96 \
  --seq-length 2048 --max-position-embeddings 2048 --vocab-size 51200 --bf16 \
  --tensor-model-parallel-size 8 --sequence-parallel \
  --pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 4 \
  --micro-batch-size 1 --global-batch-size 1536 --train-iters 95368 --lr 6e-5 \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --eval-interval 1000 --eval-iters 10 --save-interval 2000 \
  --ntp-batch-policy auto "${@:3}"
