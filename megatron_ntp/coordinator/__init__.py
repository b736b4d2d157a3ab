"""Membership, commits and the event log. No torch, no Megatron."""
