"""All that reaches into Megatron-Bridge. It is optional, so nothing here imports it early."""
