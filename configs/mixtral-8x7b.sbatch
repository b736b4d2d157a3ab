#!/bin/bash
# Mixtral 8x7B on 512 GPUs. MORE FLAGS name your data and tokenizer.
# sbatch configs/mixtral-8x7b.sbatch RUN_DIR pretrain_gpt.py [MORE FLAGS]
#SBATCH --job-name=mixtral-8x7b
#SBATCH --nodes=64
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
source configs/launch.sh 2>/dev/null || source "$(megatron-ntp files)/configs/launch.sh"

ntp_launch "${1:?give RUN_DIR}" "${2:?give the path of pretrain_gpt.py}" \
  --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 \
  --seq-length 4096 --max-position-embeddings 4096 --vocab-size 32000 \
  --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm \
  --position-embedding-type rope --rotary-base 1000000 --disable-bias-linear \
  --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16 \
  --num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 1e-2 \
  --pipeline-model-parallel-size 4 \
  --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall \
  --micro-batch-size 1 --global-batch-size 4096 --train-iters 59605 --lr 1e-4 \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --eval-interval 1000 --eval-iters 10 --save-interval 2000 \
  --ntp-batch-policy auto "${@:3}"
