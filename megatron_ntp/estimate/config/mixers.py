"""The sizes of Mamba-2 and of the gated delta-net, which differ little in their shapes."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.layers import DELTA_NET, MAMBA
from megatron_ntp.layout import split


class Mixer(NamedTuple):
    heads: int
    """Of values."""
    head_size: int
    groups: int
    """Of heads that share what writes to their states and reads them: B and C, or a key head."""
    state_size: int
    is_delta_net: bool
    taps: int = 4
    """Of its convolution."""

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def convolved(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    @property
    def projected(self) -> int:
        """With the output's gate, and each head's rates."""
        return self.convolved + self.inner + self.heads * (1 + self.is_delta_net)

    @property
    def chunk(self) -> int:
        """The tokens that its kernel takes at once."""
        return 64 if self.is_delta_net else 128


@cache
def widest_share(whole: Mixer, degree: int) -> Mixer:
    if whole.is_delta_net:
        groups = -(-whole.groups // degree)
        return whole._replace(heads=whole.heads // whole.groups * groups, groups=groups)
    shares = [split.head_share(whole.heads, whole.groups, degree, r) for r in range(degree)]
    return whole._replace(heads=shares[0].num_queries, groups=max(len(s.groups) for s in shares))


def mixers_in(blocks: str, flags: Mapping[str, Any], hidden: int) -> tuple[Mixer, ...]:
    """With Megatron's defaults."""
    mixers = []
    if MAMBA in blocks:
        size = flags.get("mamba_head_dim") or 64
        heads = flags.get("mamba_num_heads") or 2 * hidden // size
        groups, state = flags.get("mamba_num_groups") or 8, flags.get("mamba_state_dim") or 128
        mixers.append(Mixer(heads, size, groups, state, is_delta_net=False))
    if DELTA_NET in blocks:
        names = "num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim"
        given = (flags.get(f"linear_{name}") for name in names)
        heads, size, groups, state = (
            a or b for a, b in zip(given, (32, 128, 16, 128), strict=True)
        )
        taps = flags.get("linear_conv_kernel_dim") or 4
        mixers.append(Mixer(heads, size, groups, state, is_delta_net=True, taps=taps))
    for mixer in (mixer for mixer in mixers if not mixer.heads or mixer.heads % mixer.groups):
        flag = "linear-num-key-heads" if mixer.is_delta_net else "mamba-num-groups"
        raise UserError(f"{flag} {mixer.groups} does not divide {mixer.heads} heads")
    return tuple(mixers)
