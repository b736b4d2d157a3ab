"""Rows of tokens on their way to the ranks that have their experts, and back."""

import os
import socket
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from stand_in import device_queue
from stand_in.communicator import Communicator
from stand_in.nccl import _transferred
from transformer_engine_torch._kernel import check

NVLINK_PEERS = 8
"""So many ranks in a row open each other's memory by CUDA's IPC, which needs one host."""


class Routes(NamedTuple):
    wanted: torch.Tensor
    """Whether each token goes to each rank."""
    arriving: list[int]


class Peers:
    def __init__(self, group):
        # The real handles of memory travel over the group, so set-up needs all of it.
        host, told = (
            os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            [None] * group.size(),
        )
        dist.all_gather_object(told, (f"deep_ep{id(self)}", host), group)
        names, hosts = zip(*told, strict=True)
        near = hosts[group.rank() // NVLINK_PEERS * NVLINK_PEERS :][:NVLINK_PEERS]
        check(set(near) == {host}, f"cudaIpcOpenMemHandle: invalid handle, from one of {near}")
        store = dist.PrefixStore(names[0], dist.distributed_c10d._get_process_group_store(group))
        self.rank, self.size = group.rank(), group.size()
        self._comm = Communicator(store, self.rank, self.size, timedelta(days=1))

    def _swap(self, parts, lengths):
        arrivals = [parts[0].new_empty(length, *parts[0].shape[1:]) for length in lengths]
        sends, receives = (
            [(peer, each.contiguous().view(-1).view(torch.uint8)) for peer, each in enumerate(side)]
            for side in (parts, arrivals)
        )
        run = partial(_transferred, self._comm, sends, receives)
        self._comm.launch(run, [data for _, data in receives]).order_stream()
        device_queue.catch_up()
        return arrivals

    def share(self, number):
        return torch.cat(self._swap([torch.tensor([number])] * self.size, [1] * self.size)).tolist()

    def plan(self, wanted):
        return Routes(
            wanted, torch.cat(self._swap(wanted.sum(0).split(1), [1] * self.size)).tolist()
        )

    def scatter(self, rows, routes):
        return torch.cat(self._swap([rows[each] for each in routes.wanted.T], routes.arriving))

    def gather(self, rows, routes):
        """Each token's rows, added up in fp32."""
        parts = self._swap(rows.split(routes.arriving), routes.wanted.sum(0).tolist())
        sums = torch.zeros(len(routes.wanted), rows.size(1))
        for tokens, part in zip(routes.wanted.T, parts, strict=True):
            sums[tokens] += part.float()
        return sums.to(rows.dtype)

    def close(self):
        self._comm.abort()
