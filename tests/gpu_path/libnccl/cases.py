"""Rank 0 of 8, with the product's abort code on PyTorch's own `ProcessGroupNCCL`.

A case that hangs has failed. `serve.py` gives each a process with the stand-ins preloaded.
"""

import ctypes
import gc
import inspect
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.comm import groups
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.comm.links import Unanswered
from megatron_ntp.errors import GenerationAborted

SIZE = 8
libnccl = ctypes.CDLL(None)


def _integers(*values):
    return torch.tensor(values, device="cuda")


def _until(is_true):
    while not is_true():
        time.sleep(0.005)


def _form_world():
    Aborter.current = Aborter()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=SIZE)
    return Aborter.current


def _used(group=None):
    dist.all_reduce(_integers(1), group=group)
    return group


@contextmanager
def _abort_when_stalled(aborter):
    """As the supervisor's thread does. The block ends only when the abort has."""
    before = libnccl.count_stalls()

    def abort():
        _until(lambda: libnccl.count_stalls() > before)
        aborter.abort()

    with ThreadPoolExecutor() as thread:
        outcome = thread.submit(abort)
        yield
        outcome.result()


def _assert_released(aborter, call):
    with _abort_when_stalled(aborter), pytest.raises(GenerationAborted):
        call()


def _assert_recovers(aborter, communicators_lost=0):
    """The same thread, on the same stream, can work in a second world."""
    old_groups = aborter.close()
    Aborter.current = None
    assert not dist.is_initialized()
    old_groups.clear()
    gc.collect()
    torch.cuda.synchronize()
    assert libnccl.count_communicators() == communicators_lost

    _form_world()
    if not communicators_lost:  # else the peers are still late
        dist.all_reduce(total := _integers(3), group=dist.new_group([0, 1]))
        assert total.item() == 6
        dist.barrier()


def _batch(peer=1):
    operations = [dist.P2POp(start, _integers(1), peer) for start in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


def _coalesced(device=None):
    with dist._coalescing_manager(device=device):
        dist.reduce_scatter_tensor(_integers(0), _integers(*range(SIZE)))


OPERATIONS = {
    "all_gather": lambda: dist.all_gather_into_tensor(_integers(*range(SIZE)), _integers(0)),
    "reduce_scatter": lambda: dist.reduce_scatter_tensor(_integers(0), _integers(*range(SIZE))),
    "batch": _batch,
    "coalesced": _coalesced,
    "coalesced_on_device": lambda: _coalesced(device.current()),
    "send": lambda: dist.send(_integers(1), 1),
    "recv": lambda: dist.recv(_integers(1), 1),
    "barrier": dist.barrier,
}


def healthy_first_use(operation):
    aborter = _form_world()
    OPERATIONS[operation]()
    torch.cuda.synchronize()
    assert libnccl.count_communicators() == 1
    _assert_recovers(aborter)


def unused_groups_cost_nothing():
    aborter = _form_world()
    _used()
    dist.new_group([0, 1])
    dist.new_group([2, 3])
    assert libnccl.count_communicators() == 1
    _assert_recovers(aborter)


def kernels_queue_behind_a_hung_one(hung):
    aborter = _form_world()
    reshard = groups.standalone_group(dist.HashStore(), 0, 2, timedelta(days=1))
    aborter.adopt(reshard)
    members = [_used(dist.new_group([0, 1])), _used(dist.new_group([0, 2])), reshard]
    reshard.allreduce([_integers(1)]).wait()
    words = [_integers(1) for _ in members]
    libnccl.kill_peer(int(hung))
    for group, word in zip([members.pop(int(hung)), *members], words, strict=True):
        group.allreduce([word]).wait()
    with _abort_when_stalled(aborter):
        torch.cuda.synchronize()
    del reshard, group, members
    _assert_recovers(aborter)


def nothing_starts_after_an_abort(operation):
    aborter = _form_world()
    _used()
    aborter.abort()
    with pytest.raises(GenerationAborted):
        OPERATIONS[operation]()
    assert dist.is_initialized()
    _assert_recovers(aborter)


def own_abort_does_not_pass_a_barrier():
    aborter = _form_world()
    dist.barrier()
    libnccl.kill_peer(0)
    _assert_released(aborter, dist.barrier)
    assert dist.is_initialized()


def a_peers_abort_does_not_pass_a_barrier():
    _form_world()
    dist.barrier()
    libnccl.abort_peer(0)
    with pytest.raises(dist.DistBackendError, match="before all its ranks"):
        dist.barrier()


def a_start_never_ends(operation):
    aborter = _form_world()
    libnccl.delay_peers(True)
    _assert_released(aborter, OPERATIONS[operation])
    _assert_recovers(aborter, communicators_lost=1)


def a_start_never_ends_on_another_thread():
    aborter = _form_world()
    libnccl.delay_peers(True)
    with ThreadPoolExecutor() as autograd:
        _assert_released(aborter, lambda: autograd.submit(_used).result())


def a_start_never_ends_and_keeps_no_model():
    aborter = _form_world()
    libnccl.delay_peers(True)
    weight = torch.empty(1, device="cuda", requires_grad=True)
    is_alive, activations = weakref.ref(weight), [weight.clone()]
    _assert_released(aborter, lambda: dist.send(activations.pop(), 1))
    del weight
    gc.collect()
    assert is_alive() is None


def a_start_ends_after(event, operation):
    aborter = _form_world()
    libnccl.delay_peers(True)
    _assert_released(aborter, OPERATIONS[operation])
    if event == "close":
        aborter.close()
        aborter = _form_world()
    libnccl.delay_peers(False)
    _until(lambda: libnccl.count_communicators() == 0)
    assert aborter.aborted == (event != "close")
    _assert_recovers(aborter)


def a_connection_never_ends(operation):
    aborter = _form_world()
    _used()
    libnccl.kill_peer(0)
    libnccl.kill_peers_after_start(True)  # for a pair's own communicator
    with _abort_when_stalled(aborter), pytest.raises((GenerationAborted, RuntimeError)):
        OPERATIONS[operation]()
    libnccl.kill_peers_after_start(False)
    _assert_recovers(aborter)


def a_first_connection_never_ends():
    aborter = _form_world()
    libnccl.kill_peers_after_start(True)
    _assert_released(aborter, _used)
    libnccl.kill_peers_after_start(False)
    _assert_recovers(aborter)


def a_connection_never_ends_on_another_thread():
    aborter = _form_world()
    _used()
    libnccl.kill_peer(0)
    with ThreadPoolExecutor() as autograd, _abort_when_stalled(aborter):
        assert autograd.submit(OPERATIONS["all_gather"]).exception()


def an_abort_falls_inside_a_batch():
    aborter = _form_world()
    _used()
    with (
        pytest.raises((GenerationAborted, RuntimeError)),
        dist._coalescing_manager(device=device.current()),
    ):
        aborter.abort()
        dist.isend(_integers(1), 1)
    _assert_recovers(aborter)


def a_cut_frees_a_hung_gather_and_the_teams_group_lives_on():
    aborter = _form_world()
    replicas, own = _used(dist.new_group([0, 2])), _used(dist.new_group([0, 1]))
    aborter.team.groups.add(own)
    aborter.rides_out = lambda error: None
    whole, part, behind = _integers(0, 0), _integers(1), _integers(3)
    dist.all_gather_into_tensor(whole, part, group=replicas)  # which connects it
    torch.cuda.synchronize()
    libnccl.kill_peer(0)
    dist.all_gather_into_tensor(whole, part, group=replicas)
    dist.all_reduce(behind, group=own)
    aborter.cut()
    assert behind.item() == 6
    dist.all_reduce(after := _integers(4), group=own)
    assert after.item() == 8


def the_watchdog_has_seen_an_error():
    aborter = _form_world()
    _used()
    libnccl.kill_peer(0)
    dist.all_reduce(torch.empty(1, device="cuda"), async_op=True)
    libnccl.report_network_error(0)
    _until(lambda: aborter.failed_link(Unanswered(0)) == "shared")
    _assert_recovers(aborter)


def a_round_reaches_only_its_peers():
    sys.modules["megatron_ntp.reshard.shards"] = Mock()  # for checksums, and it imports Megatron
    from types import SimpleNamespace

    from megatron_ntp.reshard.exchange import Exchange

    aborter = _form_world()
    reshard = groups.standalone_group(dist.HashStore(), 0, 128, timedelta(days=1))
    aborter.adopt(reshard)
    views = {peer: [_integers(1, 2)] for peer in (7, 120)}
    exchange = Exchange(SimpleNamespace(group=reshard), views, views[7][0].dtype)
    exchange.stage_in(torch.empty(exchange.nbytes, dtype=torch.uint8, device="cuda"))
    exchange.receive()
    exchange.wait()
    assert (libnccl.count_transfers(), libnccl.count_communicators()) == (2, 1)


QUIET_METHODS = """
    _add_ephemeral_timeout _enable_collectives_timing _get_backend _get_backend_name
    _get_sequence_number_for_group _has_hooks _id _backend_id _pybind11_conduit_v1_
    _register_backend _register_on_completion_hook _set_default_backend _set_group_desc
    _set_group_name _wait_for_pending_works boxed get_backend get_group_store get_reconfigure_handle
    name rank register_abort_hook register_post_hook register_pre_hook set_timeout size unbox
    unregister_abort_hook unregister_post_hook unregister_pre_hook _set_sequence_number_for_group
"""
# These do wait for peers. The first is gloo's alone, and an abort shuts gloo's sockets.
UNGUARDED_METHODS = "monitored_barrier merge_remote_group new_window reconfigure split_group"


def every_method_of_a_group_is_known():
    unguarded = {
        name
        for name, member in vars(dist.ProcessGroup).items()
        if inspect.isroutine(member) and not (inspect.isfunction(member) or name.startswith("__"))
    }
    assert "rank" in unguarded
    unknown = unguarded - {*QUIET_METHODS.split(), *UNGUARDED_METHODS.split()}
    assert not unknown, f"add those that communicate to nccl.COLLECTIVES: {unknown}"
