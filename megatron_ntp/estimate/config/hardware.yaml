# Nominal dense peaks of the SXM parts; docs/plan.md says how the efficiencies were set.
# Hosts have the memory of NVIDIA's own systems. Bandwidths are GB/s for one GPU, one way.
a100:
  memory-gib: 79.2
  tflops: 312
  fp8-tflops: 312  # no fp8 units
  matmul-efficiency: 0.83
  attention-efficiency: 0.5
  memory-bandwidth: 2039
  domain-size: 8
  domain-bandwidth: 300
  network-bandwidth: 25
  watts: 400
  host-memory-gib: 2048
h100:
  memory-gib: 79.2
  tflops: 989
  fp8-tflops: 1979
  matmul-efficiency: 0.65
  attention-efficiency: 0.5
  flash-efficiency: 0.32
  memory-bandwidth: 3350
  domain-size: 8
  domain-bandwidth: 450
  network-bandwidth: 50
  watts: 700
  host-memory-gib: 2048
h200:
  base: h100
  memory-gib: 139.8
  memory-bandwidth: 4800
gh200:  # four to a node, as on Alps and JUPITER
  base: h100
  memory-gib: 94.5
  memory-bandwidth: 4000
  domain-size: 4
  gpus-per-node: 4
  network-bandwidth: 25
  host-memory-gib: 447
b200:
  base: h100
  memory-gib: 178.4
  tflops: 2250
  fp8-tflops: 4500
  memory-bandwidth: 8000
  domain-bandwidth: 900
  watts: 1000
b300:
  base: b200
  memory-gib: 267
  network-bandwidth: 100
  watts: 1100
gb200:
  base: h100
  memory-gib: 184
  tflops: 2500
  fp8-tflops: 5000
  memory-bandwidth: 8000
  domain-size: 72
  gpus-per-node: 4
  domain-bandwidth: 900
  watts: 1200
  host-memory-gib: 894
gb300:
  base: gb200
  memory-gib: 276
  network-bandwidth: 100
  watts: 1400
