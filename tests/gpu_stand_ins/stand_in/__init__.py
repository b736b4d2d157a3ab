"""What a GPU node has and a CPU lacks: the driver, CUDA, NCCL, and the way in for TE."""
