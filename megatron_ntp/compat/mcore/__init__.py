"""Reaches into `megatron.core` and Transformer Engine, which every trainer shares."""

from megatron_ntp.compat.mcore import needs as needs  # which declares the patches
