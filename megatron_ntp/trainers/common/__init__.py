"""How a loop is hooked and saved. Bridge's descends from Megatron-LM's, so this serves both.

Their functions have the same names, and so the same patches. What differs is a `TrainerState`.
"""
