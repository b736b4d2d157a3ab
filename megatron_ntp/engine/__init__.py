"""Takes a rank through generations, steps and faults. It knows no trainer; see `trainer.py`."""

from megatron_ntp.compat.mcore import needs as needs  # which declares the patches
