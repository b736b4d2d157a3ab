"""`ProcessGroupNCCL` over gloo, with the rules by which NCCL jobs hang.

As in PyTorch, `ProcessGroup` hands each call to a backend, so whatever wraps it wraps this too.
"""

import json
import os
import threading
from functools import partial, reduce
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType, FakeProcessGroup

from stand_in import device_queue
from stand_in.communicator import Communicator, abort_in_turn, wait_for_gloo

_backends = WeakKeyDictionary()
_thread = threading.local()


class _Work(dist.Work):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def is_completed(self):
        return self.kernel.done.is_set()


def _memory(tensor):
    """What a kernel is given: an address, whatever becomes of the tensor that had it."""
    if not (tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()):
        raise ValueError("Tensors must be contiguous")
    return tensor.data.as_strided([tensor.numel()], [1])


def _bytes(tensor):
    return _memory(tensor).view(torch.uint8)


def _operation(options):
    return getattr(options, "reduceOp", dist.ReduceOp.SUM if options is None else options)


def _reduced(comm, tensor, operation):
    result, averages = tensor.clone(), operation == dist.ReduceOp.AVG
    if comm.gloo:
        wait_for_gloo(comm.gloo.allreduce([result], dist.ReduceOp.SUM if averages else operation))
    return result / comm.size if averages else result


def _transferred(comm, sends, receives):
    """Each is a list of (peer, bytes)."""
    to_self = [data.clone() for peer, data in sends if peer == comm.rank]
    arrivals = [to_self.pop(0) if p == comm.rank else torch.empty_like(d) for p, d in receives]
    works = [
        start([data], peer, 0)
        for start, messages in (
            (comm.gloo and comm.gloo.recv, zip((p for p, _ in receives), arrivals, strict=True)),
            (comm.gloo and comm.gloo.send, sends),
        )
        for peer, data in messages
        if peer != comm.rank and data.numel()
    ]
    for work in works:
        wait_for_gloo(work)
    return arrivals


def _swapped(comm, rows):
    """One row from each rank. That takes one round of messages, where gloo's rings take many."""
    if comm.gloo and rows.numel():
        wait_for_gloo(comm.gloo.alltoall_base(arrived := torch.empty_like(rows), rows, [], []))
        return arrived
    return rows


def _gathered(comm, own):
    return _swapped(comm, own.repeat(comm.size, 1))


def _scattered(comm, whole, operation):
    if operation != dist.ReduceOp.SUM:
        return _reduced(comm, whole, operation).tensor_split(comm.size)[comm.rank]
    rows = _swapped(comm, whole.clone().view(comm.size, len(whole) // comm.size)).unbind()
    # As in a ring: the sum is rounded at each rank, and ends at this one.
    return reduce(torch.add, reversed([*rows[comm.rank :], *rows[: comm.rank]]))


def _require_whole(whole, part, size):
    if whole.dtype != part.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != size * part.numel():
        raise ValueError("output tensor size must be equal to world_size times input tensor size")


class ProcessGroupNCCL:
    Options = dist.ProcessGroupNCCL.Options
    NCCLConfig = dist.ProcessGroupNCCL.NCCLConfig
    supports_coalescing, supports_splitting = True, False

    def __init__(self, store, rank, size, options):
        if os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING", "0") != "0":
            raise NotImplementedError("the stand-in for NCCL has only blocking communicators")
        self._store, self._rank, self._size, self.options = store, rank, size, options
        self._communicators, self._connected = {}, set()
        self._batch = None
        device_queue.follow_this_thread()

    def _communicator(self, peer=None):
        if peer not in self._communicators:
            ranks = range(self._size) if peer is None else sorted([self._rank, peer])
            store = dist.PrefixStore("all" if peer is None else str(ranks), self._store)
            self._communicators[peer] = Communicator(
                store, ranks.index(self._rank), len(ranks), self.options._timeout
            )
        return self._communicators[peer]

    def _launch(self, options, run, outputs):
        if self._batch is not None:
            return self._collectives_in_batch.append((run, outputs))
        if getattr(_thread, "open_batches", 0):
            raise NotImplementedError("NCCL launches nothing while this thread has a batch open")
        comm = self._communicator()
        kernel = comm.launch(partial(run, comm), outputs)
        return _Work(kernel) if getattr(options, "asyncOp", True) else kernel.order_stream()

    def _exchange(self, options, sends, receives):
        run = partial(_transferred, sends=sends, receives=receives)
        work = self._launch(options, run, [data for _, data in receives])
        links = {("to", peer) for peer, _ in sends} | {("from", peer) for peer, _ in receives}
        if not links <= self._connected:  # the CPU waits while NCCL connects to a new peer
            self._connected |= links
            device_queue.drain()
        return work

    def allreduce_coalesced(self, tensors, opts=None):
        parts, operation = list(map(_memory, tensors)), _operation(opts)
        return self._launch(opts, lambda c: [_reduced(c, p, operation) for p in parts], parts)

    allreduce = allreduce_coalesced

    def reduce(self, tensors, opts):
        own, operation = _memory(tensors[0]), opts.reduceOp
        outputs = [own] * (opts.rootRank == self._rank)
        return self._launch(opts, lambda comm: [_reduced(comm, own, operation)], outputs)

    def broadcast(self, tensors, opts=None):
        data, root = _bytes(tensors[0]), opts.rootRank if opts else 0

        def run(comm):
            result = data.clone()
            if comm.gloo and data.numel():
                wait_for_gloo(comm.gloo.broadcast(result, root))
            return [result]

        return self._launch(opts, run, [] if root == self._rank else [data])

    def allgather_into_tensor_coalesced(self, outputs, inputs, opts=None):
        for whole, part in zip(outputs, inputs, strict=True):
            _require_whole(whole, part, self._size)
        parts, wholes = list(map(_bytes, inputs)), list(map(_bytes, outputs))
        return self._launch(opts, lambda comm: [_gathered(comm, part) for part in parts], wholes)

    def _allgather_base(self, output, own, opts=None):
        return self.allgather_into_tensor_coalesced([output], [own], opts)

    def allgather(self, outputs, inputs, opts=None):
        own, parts = _bytes(inputs[0]), list(enumerate(map(_bytes, outputs[0])))
        return self._exchange(opts, [(peer, own) for peer, _ in parts], parts)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, opts=None):
        for part, whole in zip(outputs, inputs, strict=True):
            _require_whole(whole, part, self._size)
        wholes, operation = list(map(_memory, inputs)), _operation(opts)

        def run(comm):
            return [_scattered(comm, whole, operation) for whole in wholes]

        return self._launch(opts, run, list(map(_memory, outputs)))

    def _reduce_scatter_base(self, output, whole, opts=None):
        return self.reduce_scatter_tensor_coalesced([output], [whole], opts)

    def reduce_scatter(self, outputs, inputs, opts=None):
        parts, operation = list(map(_memory, inputs[0])), _operation(opts)

        def run(comm):
            whole = _reduced(comm, torch.cat(parts), operation)
            return [whole.split(list(map(len, parts)))[comm.rank]]

        return self._launch(opts, run, [_memory(outputs[0])])

    def alltoall(self, outputs, inputs, opts=None):
        sends, receives = (list(enumerate(map(_bytes, each))) for each in (inputs, outputs))
        return self._exchange(opts, sends, receives)

    def alltoall_base(self, output, whole, output_rows, input_rows, opts=None):
        outputs, inputs = (
            tensor.data.split(list(map(int, rows)) or [len(tensor) // self._size] * self._size)
            for tensor, rows in ((output, output_rows), (whole, input_rows))
        )
        return self.alltoall(outputs, inputs, opts)

    def gather(self, outputs, inputs, opts):
        receives = list(enumerate(map(_bytes, outputs[0]))) if outputs else []
        return self._exchange(opts, [(opts.rootRank, _bytes(inputs[0]))], receives)

    def scatter(self, outputs, inputs, opts):
        sends = list(enumerate(map(_bytes, inputs[0]))) if inputs else []
        return self._exchange(opts, sends, [(opts.rootRank, _bytes(outputs[0]))])

    def barrier(self, opts=None):
        self.allreduce([torch.zeros(1)])
        device_queue.drain()

    def _transfer(self, peer, sends, receives):
        if self._batch is not None:
            self._batch[0].extend((peer, data) for data in sends)
            self._batch[1].extend((peer, data) for data in receives)
            return None
        # Outside a batch, a pair has its own communicator and stream. Pipelines depend on that.
        comm = self._communicator(peer)
        other = 1 - comm.rank
        run = partial(_transferred, comm, *([(other, d) for d in ds] for ds in (sends, receives)))
        return _Work(comm.launch(run, receives, in_queue=False))

    def send(self, tensors, peer, tag):
        return self._transfer(peer, [_bytes(tensors[0])], [])

    def recv(self, tensors, peer, tag):
        return self._transfer(peer, [], [_bytes(tensors[0])])

    def _start_coalescing(self, device):
        self._batch, self._collectives_in_batch = ([], []), []
        _thread.open_batches = getattr(_thread, "open_batches", 0) + 1

    def _end_coalescing(self, device):
        batch, self._batch = self._batch, None
        _thread.open_batches -= 1
        works = [self._launch(None, *each) for each in vars(self).pop("_collectives_in_batch")]
        return self._exchange(None, *batch) if any(batch) else next(reversed(works), None)

    def abort(self):
        abort_in_turn(list(self._communicators.values()))

    def get_error(self):
        has_failed = any(comm.has_lost_a_link() for comm in list(self._communicators.values()))
        return ErrorType.COMM_ERROR if has_failed else ErrorType.SUCCESS

    def shutdown(self):
        device_queue.drain_device()
        self.abort()

    def _set_default_timeout(self, timeout):
        self.options._timeout = timeout

    def _set_sequence_number_for_group(self):
        pass

    _group_start = _group_end = _set_sequence_number_for_group


_HANDED_OVER = (
    "_allgather_base _end_coalescing _reduce_scatter_base _start_coalescing abort allgather "
    "allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base barrier "
    "broadcast gather recv reduce reduce_scatter reduce_scatter_tensor_coalesced scatter send "
    "shutdown"
)
_NEWER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
}


def _hand_over(name, method):
    stock = getattr(dist.ProcessGroup, name)

    def call(group, *args, **kwargs):
        if (backend := _backends.get(group)) is None:
            return stock(group, *args, **kwargs)
        with torch._C._DisableTorchDispatch():
            return method(backend, *args, **kwargs)

    setattr(dist.ProcessGroup, name, call)


def _dump_trace(includeCollectives=True, onlyActive=False):
    status = {"0": {"last_completed_collective": str(Communicator.completed)}}
    return json.dumps({"pg_status": status}).encode()


def install():
    torch._C._distributed_c10d._dump_nccl_trace_json = _dump_trace
    register, wait = dist.ProcessGroup._register_backend, dist.Work.wait

    def register_backend(group, device, kind, backend):
        if isinstance(backend, ProcessGroupNCCL):
            # C++ needs a backend of its own, for the group's name. Calls that reach it fail.
            _backends[group], options = backend, FakeProcessGroup.Options()
            options.error_on_collective = True
            backend = FakeProcessGroup._create_internal(backend._rank, backend._size, options)
        register(group, device, kind, backend)

    def wait_for(work, *args, **kwargs):
        if isinstance(work, _Work):
            return work.kernel.order_stream() or True
        device_queue.catch_up()
        return wait(work, *args, **kwargs)

    for name in _HANDED_OVER.split():
        _hand_over(name, getattr(ProcessGroupNCCL, name))
    for name in _NEWER_NAMES.keys() & dir(dist.ProcessGroup):
        _hand_over(name, getattr(ProcessGroupNCCL, _NEWER_NAMES[name]))
    _hand_over("_get_backend", lambda backend, device: backend)
    _hand_over("name", lambda backend: "nccl")
    dist.ProcessGroup._register_backend, dist.Work.wait = register_backend, wait_for
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    if hasattr(c10d := dist.distributed_c10d, "_create_nccl2_process_group"):
        c10d._create_nccl2_process_group = c10d._create_nccl_process_group
