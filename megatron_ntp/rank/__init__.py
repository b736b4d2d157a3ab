"""Everything that touches Megatron's training loop."""
