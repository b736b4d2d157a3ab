"""Reports a failed link of a generation's groups, and tests a rank's links when it is asked to."""

import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.comm import groups
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.links import Unanswered
from megatron_ntp.compat.comm.team_groups import let_go
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import ErrorReport, LinksTested, PairStore, TestLinks

_LOOKS_IN_A_TIMEOUT = 8
_LEAST_SECONDS_BETWEEN = 0.5
_TEST_ELEMENTS = 2**18


def watch(link: Link, aborter: Aborter, hang_timeout: float) -> None:
    """For as long as `aborter` is the current one."""

    def look() -> None:
        unanswered, has_reported = Unanswered(hang_timeout / 2), set()
        while True:
            time.sleep(max(hang_timeout / _LOOKS_IN_A_TIMEOUT, _LEAST_SECONDS_BETWEEN))
            if Aborter.current is not aborter or aborter.aborted:
                return
            if (where := aborter.failed_link(unanswered)) and where not in has_reported:
                has_reported.add(where)
                text = "a link to another rank has failed"
                link.send(
                    ErrorReport(link.rank, "link" if where == "own" else "communication", text)
                )

    threading.Thread(target=look, name="ntp-links", daemon=True).start()


def _meet(link: Link, order: TestLinks, pair: tuple[int, int], aborter: Aborter) -> dist.Store:
    """Over the network on which the agents reach each other."""
    if link.rank == pair[0]:
        store = aborter.connect(lambda: groups.serve_store(order.address))
        link.send(PairStore(order.generation, *pair, store.port))
        return store
    while not (place := link.latest_in(order.generation, PairStore)):
        aborter.check()
        time.sleep(0.01)
    timeout = timedelta(seconds=order.seconds)
    return aborter.connect(lambda: dist.TCPStore(place.address, place.port, timeout=timeout))


def _reaches(link: Link, order: TestLinks, pair: tuple[int, int], deadline: float) -> bool:
    """Through the backend that training uses."""
    Aborter.current = aborter = Aborter()
    (timer := threading.Timer(deadline - time.monotonic(), aborter.abort)).start()
    is_reached, timeout = False, timedelta(seconds=2 * order.seconds)
    try:
        with suppress(GenerationAborted, RuntimeError, OSError):
            store = _meet(link, order, pair, aborter)
            aborter.adopt(
                group := groups.standalone_group(store, pair.index(link.rank), 2, timeout)
            )
            ones = torch.ones(_TEST_ELEMENTS, device=device.current())
            group.allreduce([ones]).wait()
            is_reached = bool((ones == 2).all()) and not aborter.aborted
            store.set(f"done{link.rank}", "")  # neither may close before the other has its sum
            aborter.wait_for(lambda: store.wait([f"done{rank}" for rank in pair], timeout))
    finally:
        timer.cancel()
        let_go(aborter.close())
        Aborter.current = None
    return is_reached


def test(link: Link, order: TestLinks) -> None:
    """Outside any world. A round ends at a fixed time, as a partner may come late from its last."""
    began, reached = time.monotonic(), {}
    for number, pair in enumerate(order.pairs.get(link.rank, ()), 1):
        if pair:
            partner = sum(pair) - link.rank
            reached[partner] = _reaches(link, order, pair, began + number * order.seconds)
    link.send(LinksTested(link.rank, order.generation, reached))
