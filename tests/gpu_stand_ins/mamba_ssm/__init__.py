"""Stands in for the kernels of mamba-ssm 2.3.1 that Megatron trains with."""

__version__ = "2.3.1"
