"""One process group: a healthy stage's ranks, then the degraded ranks that have any of its layers.

A healthy rank is in one. A degraded rank whose team is cut anew may be in several.
"""

import torch
import torch.distributed as dist

from megatron_ntp.layout.shards import StageShards
from megatron_ntp.reshard.news import News


class StageGroup:
    def __init__(
        self, group: dist.ProcessGroup, shards: StageShards, speaks_for_team: bool = True
    ) -> None:
        """Of a degraded team's stages in this group, just one `speaks_for_team`."""
        self.group, self.shards, self.speaks_for_team = group, shards, speaks_for_team
        self.news = News(group, shards.group_size)

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the group of a small tensor, in place."""
        self.group.allreduce([tensor]).wait()
        return tensor

    def largest(self, tensor: torch.Tensor) -> torch.Tensor:
        self.group.allreduce([tensor], dist.ReduceOp.MAX).wait()
        return tensor
