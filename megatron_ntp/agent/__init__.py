"""The processes of `megatron-ntp run`."""
