"""The only place that patches Megatron, torch or NVRx, or touches their private names."""
