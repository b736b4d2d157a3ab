# Mixtral 8x7B on 512 H100s, for 1T tokens. Shape, PP and EP: Megatron-LM's examples/mixtral.
world-size: 512
hardware: h100

num-layers: 32
hidden-size: 4096
ffn-hidden-size: 14336
num-attention-heads: 32
seq-length: 4096
vocab-size: 32000
group-query-attention: true
num-query-groups: 8
swiglu: true
normalization: RMSNorm
position-embedding-type: rope
rotary-base: 1000000
disable-bias-linear: true
untie-embeddings-and-output-weights: true
hidden-dropout: 0
attention-dropout: 0
bf16: true

num-experts: 8
moe-router-topk: 2
moe-aux-loss-coeff: 1e-2

pipeline-model-parallel-size: 4
expert-model-parallel-size: 8
moe-token-dispatcher-type: alltoall
micro-batch-size: 1
global-batch-size: 4096
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
enable-ntp: true

train-iters: 59605
lr: 1e-4
eval-interval: 1000

# Replace these with your data and tokenizer.
mock-data: true
tokenizer-type: NullTokenizer
