# Llama 3 70B (arXiv 2407.21783) on 1,024 H100s, for 2T tokens.
world-size: 1024
hardware: h100

num-layers: 80
hidden-size: 8192
ffn-hidden-size: 28672
num-attention-heads: 64
seq-length: 8192
vocab-size: 128256
group-query-attention: true
num-query-groups: 8
swiglu: true
normalization: RMSNorm
position-embedding-type: rope
rotary-base: 500000
disable-bias-linear: true
untie-embeddings-and-output-weights: true
hidden-dropout: 0
attention-dropout: 0
bf16: true

tensor-model-parallel-size: 8
pipeline-model-parallel-size: 4
sequence-parallel: true
micro-batch-size: 1
global-batch-size: 2048
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
enable-ntp: true
ntp-batch-policy: auto  # Smaller batches while a GPU is out, and more steps, rather than slower ones.

train-iters: 119210
lr: 1.5e-4
eval-interval: 1000

# Replace these with your data and tokenizer.
mock-data: true
tokenizer-type: NullTokenizer
