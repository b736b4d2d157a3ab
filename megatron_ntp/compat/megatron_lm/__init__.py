"""Reaches into `megatron.training`. Only its trainer may import this."""

from megatron_ntp.compat.mcore import needs as core_needs  # noqa: F401
from megatron_ntp.compat.megatron_lm import needs as needs  # both declare their patches
