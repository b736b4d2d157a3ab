"""Megatron-LM's `pretrain()` as a trainer: how it is entered, and how its flags are judged."""
