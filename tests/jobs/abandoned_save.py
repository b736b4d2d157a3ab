"""Ends NVRx's real checkpoint worker in a save that never finishes. It leaves files as evidence."""

import os
import signal
import time
from functools import partial
from pathlib import Path

from nvidia_resiliency_ext.checkpointing.async_ckpt import core, filesystem_async


class Handle:
    """Like a CUDA tensor sent to another process: only the receiver's destructor releases it."""

    def __init__(self, name):
        self.name, self.sender = name, os.getpid()

    def __del__(self):
        if os.getpid() != self.sender:
            Path(f"{self.name} released").touch()


def copy_to_host(handle):
    if handle.name == "caching":
        core.PersistentAsyncCaller._worker_data_cache["key"] = handle
    return handle.name


def write_forever(rank, name, results):
    """Python runs no signal handler during a call into C, such as a write to a slow disk."""
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if name == "caching":  # this write returns, some time after the signal
        signal.signal(signal.SIGTERM, lambda *given: (time.sleep(2), handler(*given)))
    Path(f"{name} writing").touch()
    time.sleep(1000)


def main():
    import torch.distributed as dist
    from megatron.training import async_utils, checkpointing

    from megatron_ntp.compat import patches
    from megatron_ntp.compat.megatron_lm import async_saves, offers

    offers.install()
    from megatron_ntp.trainers.common.healthy_loop import HealthyLoop

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name in ("plain", "caching"):
        async_utils._async_calls_queue = core.AsyncCallsQueue(persistent=True, cpu_shm_mode=True)
        preload = partial(copy_to_host, Handle(name))
        with patches.handled_by(object.__new__(HealthyLoop)):
            request = core.AsyncRequest(write_forever, (0, None, None), [], preload_fn=preload)
            checkpointing.schedule_async_save(request)
        if name == "caching":  # as NVRx's writer notes it
            filesystem_async.FileSystemWriterAsync._cached_identifiers.add("key")
        while not Path(f"{name} writing").exists():
            time.sleep(0.01)
        worker = async_utils._async_calls_queue.persistent_caller.process
        async_saves.abandon()
        assert not worker.is_alive()


if __name__ == "__main__":
    main()
