"""The training loops that the engine can run."""

# These declare the patches.
from megatron_ntp.compat.bridge import needs as bridge_needs
from megatron_ntp.compat.megatron_lm import needs as megatron_lm_needs

__all__ = ["bridge_needs", "megatron_lm_needs"]
