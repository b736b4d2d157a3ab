"""Calls that are slow or may never return, such as those to a shared file system."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def start[T](call: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, its thread does not hold up the process's exit."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="ntp-files", daemon=True).start()
    return outcome
