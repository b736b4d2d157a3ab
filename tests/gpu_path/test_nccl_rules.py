"""Each rule of the stand-in for NCCL, broken by two ranks; and that it computes what NCCL does."""

import threading
import time
from datetime import timedelta

import pytest

import warm

pytestmark = pytest.mark.skipif(warm.has_real_gpu(), reason="it would hang a real GPU")


def started(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    return thread


def hangs(thread):
    thread.join(0.5)
    return thread.is_alive()


def ends(thread):
    thread.join(60)
    return not thread.is_alive()


def ones():
    import torch

    return torch.ones(4, device="cuda")


def two_groups(dist):
    groups = dist.new_group(), dist.new_group()
    for group in groups:
        dist.barrier(group)
    return groups


def kernels_run_in_the_order_of_the_queue(dist, rank, store):
    works = [
        dist.all_reduce(ones(), group=g, async_op=True) for g in two_groups(dist)[:: 1 - 2 * rank]
    ]
    time.sleep(0.5)
    assert not any(work.is_completed() for work in works)


def wait_does_not_block_but_the_result_is_right(dist, rank, store):
    dist.barrier()
    if rank == 1:
        store.get("has waited")
    dist.all_reduce(tensor := ones(), async_op=True).wait()
    store.set("has waited", "")
    assert (tensor + 1).tolist() == [3] * 4


def reading_back_drains_the_queue(dist, rank, store):
    import torch

    dist.barrier()
    unrelated = ones()[0]
    if rank == 0:
        dist.all_reduce(ones(), async_op=True)
        synchronize = torch.cuda.current_stream().synchronize
        threads = [
            started(call) for call in (unrelated.tolist, synchronize, torch.cuda.synchronize)
        ]
        assert all(map(hangs, threads))
        threading.Timer(0.3, store.set, ["go", ""]).start()
        unrelated.item()
        assert store.check(["go"]) and all(map(ends, threads))
    else:
        store.get("go")
        dist.all_reduce(ones())


def a_first_use_drains_the_queue(dist, rank, store):
    (used, _), unused = two_groups(dist), dist.new_group()
    if rank == 0:
        dist.all_reduce(ones(), group=used, async_op=True)
    assert hangs(started(lambda: dist.all_reduce(ones(), group=unused, async_op=True)))


def a_first_use_cannot_be_aborted(dist, rank, store):
    group = dist.new_group()
    if rank == 0:
        assert hangs(use := started(lambda: dist.all_reduce(ones(), group=group, async_op=True)))
        group.abort()
        assert hangs(use)


def a_first_transfer_to_a_peer_blocks_the_cpu(dist, rank, store):
    dist.barrier()
    if rank == 0:
        sends = [dist.P2POp(dist.isend, ones(), 1)]
        assert hangs(started(lambda: dist.batch_isend_irecv(sends)))


def an_abort_waits_for_its_groups_queued_work(dist, rank, store):
    stuck, behind = two_groups(dist)
    if rank == 0:
        for group in (stuck, behind):
            dist.all_reduce(ones(), group=group, async_op=True)
        assert hangs(abort := started(behind.abort))
        stuck.abort()
        assert ends(abort)


def an_abort_leaves_nan_and_raises_nothing(dist, rank, store):
    dist.barrier()
    if rank == 0:
        dist.all_reduce(tensor := ones())
        threading.Timer(0.3, dist.group.WORLD.abort).start()
        dist.barrier()
        assert tensor.isnan().all()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            dist.all_reduce(tensor)


def ntps_abort_lets_kernels_that_move_data_end(dist, rank, store):
    from megatron_ntp.compat.comm import abort

    abort._STILL_SECONDS, abort._MOST_SECONDS_TO_SETTLE = 1.0, 30.0
    dist.barrier()
    tensors = [ones() for _ in range(4)]
    for tensor in tensors:
        time.sleep(0.1 * rank)
        dist.all_reduce(tensor, async_op=True)
    abort.Aborter().abort()
    assert [tensor.tolist() for tensor in tensors] == [[2] * 4] * 4


def ntps_pinning_waits_for_a_capture(dist, rank, store):
    import torch

    from megatron_ntp import device

    memory, outcome = torch.zeros(8), []
    with device.graph_capture, torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), 32, 0)
        assert hangs(pinning := started(lambda: outcome.append(device.pin(memory, "cuda"))))
    assert ends(pinning) and outcome == [None]


def collectives_compute_what_they_should(dist, rank, store):
    import torch

    def mine(length=4):
        return torch.arange(length, device="cuda") + 10.0 * rank

    dist.all_reduce(tensor := mine(), dist.ReduceOp.AVG)
    assert tensor.tolist() == [5, 6, 7, 8]
    dist.reduce_scatter_tensor(half := mine(2), mine())
    assert half.tolist() == [[10, 12], [14, 16]][rank]
    dist.all_gather_into_tensor(tensor, mine(2))
    assert tensor.tolist() == [0, 1, 10, 11]
    dist.all_gather(parts := [mine(1), mine(2)], mine(1 + rank))
    assert [part.tolist() for part in parts] == [[0], [10, 11]]
    dist.all_to_all_single(tensor := mine([2, 6][rank]), mine(), [[1, 1], [3, 3]][rank], [1, 3])
    assert tensor.tolist() == [[0, 10], [1, 2, 3, 11, 12, 13]][rank]
    dist.broadcast(tensor := mine(), 1)
    assert tensor.tolist() == [10, 11, 12, 13]
    dist.gather_object(rank, gathered := [None, None] if rank == 0 else None)
    assert gathered == [[0, 1], None][rank]
    (dist.send if rank else dist.recv)(tensor := mine(), 1 - rank)
    assert tensor.tolist() == [10, 11, 12, 13]
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(mine()[::2])


def one_rank(case, rank, path):
    import os

    import torch.distributed as dist

    store = dist.FileStore(path)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2)
    case(dist, rank, store)
    store.set(f"done{rank}", "")
    store.wait(["done0", "done1"], timedelta(seconds=60))
    os._exit(0)


@pytest.mark.parametrize(
    "case",
    [
        kernels_run_in_the_order_of_the_queue,
        wait_does_not_block_but_the_result_is_right,
        reading_back_drains_the_queue,
        a_first_use_drains_the_queue,
        a_first_use_cannot_be_aborted,
        a_first_transfer_to_a_peer_blocks_the_cpu,
        an_abort_waits_for_its_groups_queued_work,
        an_abort_leaves_nan_and_raises_nothing,
        ntps_abort_lets_kernels_that_move_data_end,
        ntps_pinning_waits_for_a_capture,
        collectives_compute_what_they_should,
    ],
)
def test_rule(case, tmp_path):
    path = str(tmp_path / "store")
    assert warm.run_together(one_rank, [(case, rank, path) for rank in (0, 1)], on_gpu=True)
