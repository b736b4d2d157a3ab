"""The only place that patches another package or touches its private names.

That goes for Megatron, torch, Transformer Engine, NVRx and the standard library alike.
`tests/unit/test_compat_boundary.py` holds the rest of the package to it.
"""
