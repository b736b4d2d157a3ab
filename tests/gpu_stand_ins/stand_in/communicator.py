"""An NCCL communicator over gloo: how it is made, how its kernels hang, and how it is aborted."""

import os
import queue
import re
import sys
import threading
from functools import partial

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Work

from stand_in import device_queue, graphs

wait_for_gloo = Work.wait
_RETRY_SECONDS = 1.0
_LOST_PEER = re.compile("Connection|Read error|Socket|Broken pipe|Timed out|writev")


def _forever():
    threading.Event().wait()


def _spoil(tensor):
    """Integers have no NaN, so they get every bit set, which is also fp8's NaN."""
    if tensor.is_floating_point():
        tensor.fill_(float("nan"))
    else:
        tensor.fill_(255 if tensor.dtype == torch.uint8 else -1)


def abort_in_turn(communicators):
    """A group's. A computation may be waiting for a kernel of the last of them."""
    if fresh := [each for each in communicators if each.end_kernels()]:
        device_queue.await_work_queued_ahead()
    for each in fresh:
        each.hang_up()


class Communicator:
    completed = 0
    """Kernels of this process."""

    def __init__(self, store, rank, size, timeout):
        """Blocks until all ranks have come. Until it returns there is nothing to abort."""
        from megatron_ntp.compat.comm import abort, links

        self._unanswered = links.Unanswered(_RETRY_SECONDS)
        self.rank, self.size, self.is_aborted = rank, size, False
        device_queue.drain()
        if rank == 0:
            store.set("unique id", "")
        store.get("unique id")
        before = abort._open_sockets() if size > 1 else None
        self.gloo = self.bootstrap(store, timeout) if size > 1 else None
        self._sockets = abort._open_sockets() - before if size > 1 else set()
        self._lock, self._running, self._last = threading.Lock(), None, None
        self._kernels, self._graphs_gone = queue.SimpleQueue(), set()
        threading.Thread(target=self._serve, name="nccl", daemon=True).start()

    def bootstrap(self, store, timeout):
        try:
            return ProcessGroupGloo(store, self.rank, self.size, timeout)
        except RuntimeError:
            _forever()  # NCCL's bootstrap has sockets of its own, and no deadline

    def has_lost_a_link(self):
        """InfiniBand gives up after its retries. NCCL records that, and the kernel spins on."""
        from megatron_ntp.compat.comm import abort

        sockets = self._sockets & abort._open_sockets() if self._running else ()
        return bool(self._unanswered.among(descriptor for descriptor, _ in sockets))

    def launch(self, run, outputs, in_queue=True):
        """`run` returns the values of `outputs`, and leaves those alone: it may be abandoned."""
        if graphs.is_capturing():
            self._graphs_gone.add(graphs.note_kernel(partial(self._replay, run, outputs)))
        with self._lock:
            if self.is_aborted:
                raise torch.distributed.DistBackendError("NCCL communicator was aborted")
            self._last = kernel = device_queue.Kernel(in_queue)
            self._kernels.put((kernel, run, outputs))
        return kernel

    def _replay(self, run, outputs):
        try:
            self.launch(run, outputs).order_stream()
        except torch.distributed.DistBackendError:  # its kernel sees the abort, and ends
            for output in outputs:
                _spoil(output)

    def _serve(self):
        while entry := self._kernels.get():
            kernel, run, outputs = entry
            kernel.await_turn()
            with self._lock:
                if self.is_aborted:
                    self._end(kernel, outputs)
                    continue
                self._running = kernel, outputs
            values = self._attempt(run)
            with self._lock:
                if self._running is None:
                    return  # another thread has taken this one's place
                if values is None:
                    return  # it hangs until the abort
                self._running = None
                self._end(kernel, outputs, values)
                Communicator.completed += 1
            del entry, run, outputs, values

    def _attempt(self, run):
        try:
            return run()
        except Exception as error:
            is_watched = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
            if not self.is_aborted and (is_watched or not _LOST_PEER.search(str(error))):
                print(f"stand-in for NCCL: {error!r}", file=sys.stderr, flush=True)
                os.abort()  # as PyTorch's watchdog does
            return None

    @staticmethod
    def _end(kernel, outputs, values=None):
        for index, output in enumerate(outputs):
            _spoil(output) if values is None else output.copy_(values[index].view(output.shape))
        kernel.done.set()

    def abort(self):
        abort_in_turn([self])

    def end_kernels(self):
        """Each ends, with garbage, once its turn has come. This waits for the last."""
        with self._lock, torch._C._DisableTorchDispatch():
            if is_first := not self.is_aborted:
                self.is_aborted = True
                self._kernels.put(None)
            if self._running:
                self._end(*self._running)
                self._running = None
                threading.Thread(target=self._serve, name="nccl", daemon=True).start()
        if self._last:
            self._last.done.wait()
        for is_gone in list(self._graphs_gone):
            is_gone.wait()
        return is_first

    def hang_up(self):
        from megatron_ntp.compat.comm import abort

        for descriptor, _ in self._sockets and self._sockets & abort._open_sockets():
            abort._shut_down(descriptor)
