# The system of the NTP paper (arXiv 2504.06095): 480B on 32,768 GPUs in domains of 32.
# The GPU, vocabulary, stage split and training length are this file's own choices.
world-size: 32768
hardware: gb200
ntp-domain-size: 32

num-layers: 100
hidden-size: 20480
num-attention-heads: 128
seq-length: 16384
vocab-size: 131072
bf16: true

tensor-model-parallel-size: 32
pipeline-model-parallel-size: 8
decoder-first-pipeline-num-layers: 11
decoder-last-pipeline-num-layers: 11
sequence-parallel: true
micro-batch-size: 1
global-batch-size: 1024
use-distributed-optimizer: true
overlap-grad-reduce: true
overlap-param-gather: true
enable-ntp: true
ntp-batch-policy: shrink
ntp-min-tp-size: 28
ntp-keep-stages: true  # As in the paper.

train-iters: 900000
lr: 8e-5
eval-interval: 1000

# Replace these with your data and tokenizer.
mock-data: true
tokenizer-type: NullTokenizer

failures:
  hardware-repair-days: 5
  node-share: 0  # As in the paper.

# The paper's assumptions, where they differ from what a job does today.
recovery:
  repack: true          # Damaged domains are packed into as few replicas as can be.
  max-gpu-power: 1.3
  max-group-power: 1.3  # Its proposed rack can power every GPU's boost.
