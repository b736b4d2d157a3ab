#!/bin/bash
# Llama 3 8B on 128 GPUs. MORE FLAGS name your data and tokenizer.
# sbatch configs/llama3-8b.sbatch RUN_DIR pretrain_gpt.py [MORE FLAGS]
#SBATCH --job-name=llama3-8b
#SBATCH --nodes=16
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
  --seq-length 8192 --max-position-embeddings 8192 --vocab-size 128256 \
  --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm \
  --position-embedding-type rope --rotary-base 500000 --disable-bias-linear \
  --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16 \
  --tensor-model-parallel-size 4 --sequence-parallel \
  --micro-batch-size 1 --global-batch-size 512 --train-iters 238419 --lr 3e-4 \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --eval-interval 1000 --eval-iters 10 --save-interval 2000 \
  --ntp-batch-policy auto "${@:3}"
