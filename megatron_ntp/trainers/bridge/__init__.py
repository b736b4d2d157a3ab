"""Megatron-Bridge's `pretrain()` as a trainer: how it is entered, and how its config is judged."""
