"""The table of Megatron's features: which NTP supports, and which it refuses."""
