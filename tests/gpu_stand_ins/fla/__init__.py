"""Stands in for the kernels of flash-linear-attention 0.5 that the gated delta-net trains with."""
