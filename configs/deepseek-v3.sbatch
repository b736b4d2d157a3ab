#!/bin/bash
# DeepSeek-V3's shape on 2,048 GPUs. MORE FLAGS name your data and tokenizer.
# sbatch configs/deepseek-v3.sbatch RUN_DIR pretrain_gpt.py [MORE FLAGS]
#SBATCH --job-name=deepseek-v3
#SBATCH --nodes=256
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
source configs/launch.sh 2>/dev/null || source "$(megatron-ntp files)/configs/launch.sh"

ntp_launch "${1:?give RUN_DIR}" "${2:?give the path of pretrain_gpt.py}" \
  --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 \
  --seq-length 4096 --max-position-embeddings 4096 --vocab-size 129280 \
  --swiglu --normalization RMSNorm --norm-epsilon 1e-6 \
  --position-embedding-type rope --disable-bias-linear \
  --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16 \
  --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm \
  --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 \
  --num-experts 256 --moe-layer-freq '([0]*3+[1]*58)' --moe-ffn-hidden-size 2048 \
  --moe-shared-expert-intermediate-size 2048 --moe-router-topk 8 \
  --moe-router-num-groups 8 --moe-router-group-topk 4 --moe-router-topk-scaling-factor 2.5 \
  --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-dtype fp32 \
  --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4 \
  --tensor-model-parallel-size 2 --sequence-parallel \
  --pipeline-model-parallel-size 16 \
  --decoder-first-pipeline-num-layers 3 --decoder-last-pipeline-num-layers 2 \
  --expert-model-parallel-size 32 --expert-tensor-parallel-size 1 \
  --moe-token-dispatcher-type alltoall \
  --micro-batch-size 1 --global-batch-size 15360 --train-iters 235240 --lr 2.2e-4 \
  --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather \
  --eval-interval 1000 --eval-iters 10 --save-interval 2000 \
  --ntp-batch-policy auto "${@:3}"
