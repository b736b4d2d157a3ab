"""Ends the checkpoint worker of an aborted epoch."""

from megatron.training import async_utils


def abandon() -> None:
    from nvidia_resiliency_ext.checkpointing.async_ckpt import filesystem_async

    if caller := getattr(async_utils._async_calls_queue, "persistent_caller", None):
        caller.sigterm_timeout = 0  # its save can never be finalized, so do not wait for it
    async_utils.reset_persistent_async_worker()
    # The next save would take a result that is left here for its own, and write a wrong index.
    results = filesystem_async._results_queue
    while results is not None and not results.empty():
        results.get_nowait()
