# DeepSeek-V3's shape on 2,048 H100s, for 14.8T tokens. It is in bf16 and predicts one token.
world-size: 2048
hardware: h100

num-layers: 61
hidden-size: 7168
ffn-hidden-size: 18432
num-attention-heads: 128
seq-length: 4096
vocab-size: 129280
swiglu: true
normalization: RMSNorm
norm-epsilon: 1e-6
position-embedding-type: rope
disable-bias-linear: true
untie-embeddings-and-output-weights: true
hidden-dropout: 0
attention-dropout: 0
bf16: true

multi-latent-attention: true
q-lora-rank: 1536
kv-lora-rank: 512
qk-head-dim: 128
qk-pos-emb-head-dim: 64
v-head-dim: 128
qk-layernorm: true

num-experts: 256
moe-layer-freq: ([0]*3+[1]*58)
moe-ffn-hidden-size: 2048
moe-shared-expert-intermediate-size: 2048
moe-router-topk: 8
moe-router-num-groups: 8
moe-router-group-topk: 4
moe-router-topk-scaling-factor: 2.5
moe-router-score-function: sigmoid
moe-router-enable-expert-bias: true
moe-router-dtype: fp32
moe-router-load-balancing-type: seq_aux_loss
moe-aux-loss-coeff: 1e-4

tensor-model-parallel-size: 2
sequence-parallel: true
pipeline-model-parallel-size: 16
decoder-first-pipeline-num-layers: 3
decoder-last-pipeline-num-layers: 2
expert-model-parallel-size: 32
expert-tensor-parallel-size: 1
moe-token-dispatcher-type: alltoall
micro-batch-size: 1
global-batch-size: 15360
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
enable-ntp: true
ntp-batch-policy: auto  # Smaller batches while a GPU is out, and more steps, rather than slower ones.

train-iters: 235240
lr: 2.2e-4
eval-interval: 1000

# Replace these with your data and tokenizer.
mock-data: true
tokenizer-type: NullTokenizer
