"""Buffers that a TP group shares, for communication beside a matrix product.

As in TE, one communicator serves all buffers, and goes with the first that is freed. No abort
reaches it. A kernel waits for a lost peer: there for minutes each, and here for ever.
"""

import os
import socket
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from stand_in import device_queue
from stand_in.communicator import Communicator
from stand_in.nccl import _gathered, _scattered

from ._kernel import KERNELS, check, refuse
from .enums import BY_NAME

_shared = []


def _exported(thing):
    KERNELS[thing.__name__] = thing
    return thing


@_exported
def device_supports_multicast(device_id=-1):
    return True


@_exported
def ubuf_built_with_mpi():
    return False


@_exported
def get_stream_priority_range(device_id=-1):
    return 0, -3


@_exported
class CommOverlapHelper:
    def __init__(self, world, domain):
        check(world.name() == domain.name(), "Intra-node group must be on the same backend")
        self.world, self.domain = world, domain

    def meet(self):
        dist.all_reduce(word := torch.ones(1), group=self.world)
        word.item()

    def connect(self):
        """Peers pass handles through sockets that are named by their places alone."""
        place = f"{self.domain.rank()}-{self.world.rank() // self.domain.size()}"
        with socket.socket(socket.AF_UNIX) as channel:
            channel.bind(f"\0userbuffers-{os.environ['MASTER_PORT']}-{place}")
            self.meet()
            store = dist.distributed_c10d._get_process_group_store(self.domain)
            size, patience = self.domain.size(), timedelta(days=1)
            comm = Communicator(dist.PrefixStore("ub", store), self.domain.rank(), size, patience)
        return comm


@_exported
class CommOverlap:
    def __init__(self, shape, dtype, helper, tp_size, *args, use_cublasmp, atomic_gemm, **options):
        refuse(cublasmp=use_cublasmp, atomic_gemm=atomic_gemm)
        check(helper.domain.size() == tp_size, "the domain is not the TP group")
        if not _shared:
            _shared.append(helper.connect())
        helper.meet()  # to register the buffer
        self._comm, self._buffer = _shared[0], torch.zeros(shape, dtype=dtype)
        self._own = self._buffer.chunk(tp_size)[self._comm.rank]

    def __del__(self):
        device_queue.drain()
        if _shared:
            _shared.pop().abort()

    def with_cublasmp(self):
        return False

    def is_fp8_ubuf(self):
        return self._buffer.element_size() == 1

    def copy_into_buffer(self, tensor, local_chunk=False):
        target = self._own if local_chunk else self._buffer
        check(tensor.element_size() == target.element_size(), "dtypes are not compatible")
        check(tensor.numel() == target.numel(), "Tried to copy an invalid tensor")
        target.data.copy_(tensor.detach().reshape(target.shape))

    def get_buffer(self, local_chunk=False, shape=None):
        part = (self._own if local_chunk else self._buffer).data
        return part if shape is None else part.view(shape)

    def _run(self, exchange, target):
        self._comm.launch(lambda: [exchange()], [target.data]).order_stream()
        device_queue.catch_up()

    def gather(self):
        self._run(partial(_gathered, self._comm, self._own.flatten()), self._buffer)

    def scatter(self, sums, target):
        check(sums.numel() == self._buffer.numel(), "the product does not fill the buffer")
        refuse(reduce_scatter_in_fp8=self.is_fp8_ubuf())
        self._run(partial(_scattered, self._comm, sums.flatten(), dist.ReduceOp.SUM), target)

    def beside(self, product, kind, extra_output, is_bulk):
        """A bulk exchange is of the buffer, and has nothing to do with the product."""
        if kind == BY_NAME["CommOverlapType"].AG:
            self.gather()
            return product()
        result = product()
        self.scatter(*(self._buffer, self._own) if is_bulk else (result[0], extra_output))
        return [*result[:3], extra_output]


@_exported
class CommOverlapP2P(CommOverlap):
    """Its ring gives the same result."""
