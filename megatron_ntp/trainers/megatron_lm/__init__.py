"""Megatron-LM's `pretrain()` as a trainer: how it is entered, hooked and saved."""

from megatron_ntp.compat.megatron_lm import needs as needs  # which declares the patches
