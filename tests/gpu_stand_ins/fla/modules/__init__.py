"""Megatron-Bridge imports these two, for a model that is not Megatron's."""

FusedRMSNormGated = ShortConvolution = None
