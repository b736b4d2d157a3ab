"""Snapshots, taken in chunks into real stores, and read back as a restore reads them."""

import errno
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import torch

from megatron_ntp import device
from megatron_ntp.errors import UserError
from megatron_ntp.layout.mirror import Key
from megatron_ntp.layout.shards import Grid, ParamInfo, StageShards
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import AgentAddress
from megatron_ntp.protocol.token import HANDSHAKE_SECONDS
from megatron_ntp.snapshots import budget, snapshot, store
from megatron_ntp.snapshots.restore import _Copy
from megatron_ntp.snapshots.settings import OptimizerSettings
from megatron_ntp.snapshots.state import Held
from megatron_ntp.snapshots.store import MirrorClient, MirrorError, MirrorStore

PATIENCE = 60
"""Only ends a test that would otherwise hang."""


class Rank:
    """One rank with its agent's store and a buddy's."""

    def __init__(self, stack, sizes, buffers=(), copies=2, generation=0):
        self._stack, self._generation = stack, generation
        self.stores = [MirrorStore(wire.listen("127.0.0.1"), "token") for _ in range(copies)]
        self.clients = list(map(self.connect, self.stores))
        params, held, start = [], {}, 0
        for number, size in enumerate(sizes):
            span, start = (start, start + size), start + size
            params.append(ParamInfo(f"p{number}", (size, 1), None, (1,), 0, 0, span, Grid(1, 1, 1)))
            held[f"p{number}"] = Held((0, size), {"": torch.empty(size), "mean": torch.empty(size)})
        named = {f"buffer {n}": torch.empty(size) for n, size in enumerate(buffers)}
        self.state = SimpleNamespace(buffers=named, held=held)
        shards, key = StageShards(1, [start], params), Key(generation, 0, 0)
        self.snapshots = snapshot.Snapshots(self.state, shards, 0, key, self.clients)
        stack.callback(self.snapshots.close)

    def connect(self, to):
        client = MirrorClient(AgentAddress("", "127.0.0.1", to.port), "token")
        return self._stack.enter_context(closing(client))

    def step(self):
        """Changes all of the state, and returns it."""
        owned = [tensor for held in self.state.held.values() for tensor in held.tensors.values()]
        return torch.cat(
            [torch.empty(0), *(t.normal_() for t in [*self.state.buffers.values(), *owned])]
        )

    def start(self, iteration, **numbers):
        outcome = Future()
        self.snapshots.start({"iteration": iteration} | numbers, outcome.set_result)
        self.snapshots.prepare()
        return outcome

    def take(self, iteration):
        assert self.start(iteration).result(PATIENCE) is None

    def read(self, holder, slot, iteration):
        key = Key(self._generation, 0, slot)
        copy = _Copy(self.connect(holder), key, iteration, is_local=holder is self.stores[0])
        parts = [*copy.buffers().values()]
        for param in copy.shards().params:
            parts += copy.tensors(param.name).values()
        return torch.cat([torch.empty(0), *parts])


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(snapshot, "MIN_CHUNK_BYTES", 3000)  # less than a block, and out of step
    torch.manual_seed(0)
    with ExitStack() as stack:
        yield stack


def hold_back(stack, monkeypatch, owner, name, when=lambda *args: True):
    """Stops such calls at their start. Returns events for "one has come" and "let them go"."""
    reached, released, function = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*args, **kwargs):
        if when(*args):
            reached.set()
            assert released.wait(PATIENCE)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, held)
    stack.callback(released.set)
    return reached, released


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(
    ("sizes", "buffers"),
    [([], []), ([], [5]), ([1], []), ([7, 5000, 1, 1024, 333], [8, 3]), ([100_003], [])],
)
def test_every_copy_reads_back_as_the_state_that_was_taken(stack, sizes, buffers, copies):
    rank = Rank(stack, sizes, buffers, copies)
    states = []
    for iteration in range(4):
        states.append(rank.step())
        rank.take(iteration)
        for holder in rank.stores:
            for kept in range(max(iteration - 1, 0), iteration + 1):
                assert torch.equal(rank.read(holder, kept % 2, kept), states[kept])


def test_the_settings_of_a_group_for_each_of_many_layers_are_kept(stack):
    def built():
        groups = [{"params": [torch.zeros(1)], "lr_mult": 0.99**layer} for layer in range(400)]
        settings = OptimizerSettings(SimpleNamespace(optimizer=(adam := torch.optim.Adam(groups))))
        settings.follow_groups()
        return settings, adam

    (before, loaded), (after, fresh), rank = built(), built(), Rank(stack, [1])
    for number, group in enumerate(loaded.param_groups):
        group.update(betas=(0.9, 1 / (number + 2)), eps=1e-3, recent=[0.5] * number)
    assert rank.start(0, settings=before.changes()).result(PATIENCE) is None
    after.apply(_Copy(rank.connect(rank.stores[1]), Key(0, 0, 0), 0, False).numbers["settings"])
    assert fresh.state_dict() == loaded.state_dict()


def test_state_that_appears_or_is_replaced_is_followed_and_spares_the_last_snapshot(stack):
    rank, states = Rank(stack, [7, 5001]), []
    for iteration in range(6):
        if iteration:  # odd lengths in 16 bits put the next entry off its alignment
            added = {"low": torch.bfloat16, "slow": torch.float32} if iteration > 1 else {}
            dtypes = {"": torch.float32, "mean": torch.float32} | added
            rank.state.held = {
                name: Held(window, {k: torch.empty(window[1], dtype=d) for k, d in dtypes.items()})
                for name, (window, _) in rank.state.held.items()
            }
        states.append(rank.step())
        rank.take(iteration)
        for holder in rank.stores:
            for kept in range(max(iteration - 1, 0), iteration + 1):
                assert torch.equal(rank.read(holder, kept % 2, kept), states[kept])


def test_the_optimizer_does_not_wait_for_the_network(stack, monkeypatch):
    rank = Rank(stack, [50_000])
    _, released = hold_back(stack, monkeypatch, rank.clients[1], "_request")
    taken, outcome = rank.step(), rank.start(0)
    rank.snapshots.wait_until_copied()
    rank.step()
    assert not outcome.done()
    released.set()
    assert outcome.result(PATIENCE) is None
    assert all(torch.equal(rank.read(holder, 0, 0), taken) for holder in rank.stores)


def test_chunks_leave_before_the_last_is_copied_and_half_a_slot_is_no_snapshot(stack, monkeypatch):
    rank = Rank(stack, [50_000])
    for iteration in range(2):
        rank.step()
        rank.take(iteration)
    buddy = rank.connect(rank.stores[1])
    place = Key(0, 0, 0), rank.snapshots.nbytes // 4, 64
    before = buddy.read(*place)

    late = snapshot.MAX_CHUNKS // 2
    _, released = hold_back(stack, monkeypatch, snapshot, "_copy", lambda _, n, chunk: n == late)
    taken, outcome = rank.step(), rank.start(2)
    while buddy.read(*place) == before:
        assert not outcome.done()
    for holder in rank.stores:
        for iteration in (0, 2):
            with pytest.raises(MirrorError, match="header is damaged"):
                rank.read(holder, 0, iteration)
    released.set()
    assert outcome.result(PATIENCE) is None
    assert torch.equal(rank.read(rank.stores[1], 0, 2), taken)


def test_a_copy_that_fails_midway_is_reported_and_leaves_no_snapshot(stack, monkeypatch):
    rank, calls, copy = Rank(stack, [50_000]), iter(range(1000)), torch._foreach_copy_

    def failing(*args):
        if next(calls) == 9:
            raise device.DeviceError("it fell off the bus")
        copy(*args)

    monkeypatch.setattr(torch, "_foreach_copy_", failing)
    assert isinstance(rank.start(0).result(PATIENCE), device.DeviceError)
    with pytest.raises(device.DeviceError):
        rank.snapshots.wait_until_copied()
    for holder in rank.stores:
        with pytest.raises(MirrorError, match="header is damaged"):
            rank.read(holder, 0, 0)


def test_both_slots_are_ready_before_they_are_needed_and_not_by_the_caller(stack, monkeypatch):
    made, pinners, create = threading.Semaphore(0), [], store._MemoryFile

    def counted(size):
        made.release()
        return create(size)

    monkeypatch.setattr(store, "_MemoryFile", counted)
    monkeypatch.setattr(device, "pin", lambda *args: pinners.append(threading.current_thread()))
    rank = Rank(stack, [5000])
    rank.snapshots.prepare()
    for iteration in range(2):
        assert all(made.acquire(timeout=PATIENCE) for _ in rank.stores)
        rank.take(iteration)
    rank.take(2)
    assert not made.acquire(blocking=False)
    assert len(pinners) == 2 and threading.current_thread() not in pinners


def after_a_fault(stack, monkeypatch):
    """A rank of generation 1 that has taken one snapshot, while generation 0's is still kept."""
    rank, asked = Rank(stack, [5000], generation=1), threading.Semaphore(0)
    must_wait = MirrorStore._must_wait_for_room

    def noted(self, key):
        if answer := must_wait(self, key):
            asked.release()
        return answer

    monkeypatch.setattr(MirrorStore, "_must_wait_for_room", noted)
    for holder in rank.stores:
        rank.connect(holder).write(Key(0, 0, 1), 3, [b"old"])
        holder.keep_only(lambda key: True, 1, goes_on=lambda rank: True)
    rank.step()
    rank.take(0)
    assert all(asked.acquire(timeout=PATIENCE) for _ in rank.stores)
    return rank


def test_a_store_never_holds_a_third_slot_for_a_rank(stack, monkeypatch):
    rank = after_a_fault(stack, monkeypatch)
    for holder in rank.stores:
        with pytest.raises(MirrorError, match="no snapshot"):
            rank.connect(holder).read(Key(1, 0, 1), 0, 1)
        holder.keep_only(lambda key: key.generation == 1, 1, lambda rank: True)  # the first commit
    taken = rank.step()
    rank.take(1)
    assert all(torch.equal(rank.read(holder, 1, 1), taken) for holder in rank.stores)


@pytest.mark.parametrize("size", [100, 3 * 2**20, 5 * 2**20 + 1])
def test_a_rank_that_goes_on_gets_its_old_memory_and_no_other_does(stack, size):
    holder = (rank := Rank(stack, [1], copies=1)).stores[0]
    client = rank.connect(holder)
    old = [client.map(Key(0, number, 0), 3 * 2**20) for number in (0, 1)]
    for memory in old:
        memory[:3] = b"old"
    holder.keep_only(lambda key: False, 1, goes_on=lambda number: number == 0)
    assert client.read(Key(1, 0, 0), 0, 3) == bytes(3)
    for number in (0, 1):
        client.write(Key(1, number, 0), size, [b"new", bytes(size - 4), b"!"])
        assert client.read(Key(1, number, 0), size - 1, 1) == b"!"
    assert [memory[:3] for memory in old] == [b"new", b"old"]


def test_a_write_that_outlasts_its_generation_cannot_reach_the_next(stack):
    holder = (rank := Rank(stack, [1], copies=1)).stores[0]
    client = rank.connect(holder)

    def late_parts():
        holder.keep_only(lambda key: False, 1, goes_on=lambda number: True)
        client.write(Key(1, 0, 0), 4, [b"good"])
        yield b"late"

    rank.connect(holder).write(Key(0, 0, 0), 4, late_parts())
    assert client.read(Key(1, 0, 0), 0, 4) == b"good"


def test_a_rank_can_leave_while_its_second_slot_waits_for_room(stack, monkeypatch):
    rank = after_a_fault(stack, monkeypatch)
    ThreadPoolExecutor(1).submit(rank.snapshots.close).result(PATIENCE)
    for holder in rank.stores:
        assert rank.connect(holder).read(Key(0, 0, 1), 0, 3) == b"old"


def test_a_generation_that_ends_during_an_allocation_gets_no_slot(stack, monkeypatch):
    rank = Rank(stack, [5000], copies=1)
    reached, released = hold_back(stack, monkeypatch, store, "_MemoryFile")
    outcome = rank.start(0)
    assert reached.wait(PATIENCE)
    rank.stores[0].keep_only(lambda key: False, 1, goes_on=lambda rank: True)
    released.set()
    assert str(outcome.result(PATIENCE)) == "generation 0 has ended"


def test_a_lack_of_memory_while_preparing_is_the_snapshots_error(stack, monkeypatch):
    def full(size):
        raise OSError("No space left on device")

    monkeypatch.setattr(store, "_MemoryFile", full)
    rank = Rank(stack, [5000])
    rank.snapshots.prepare()
    error = rank.start(0).result(PATIENCE)
    assert isinstance(error, MemoryError) and "no host memory" in str(error)


def test_a_store_outlasts_a_lack_of_descriptors_and_makes_room_among_idle_callers(
    stack, monkeypatch
):
    class Exhausted(socket.socket):
        failures = 2

        def accept(self):
            if self.failures:
                self.failures -= 1
                raise OSError(errno.EMFILE, "Too many open files")
            return super().accept()

    monkeypatch.setattr(store, "_MOST_STRANGERS", 3)
    port = MirrorStore(Exhausted(fileno=wire.listen("127.0.0.1").detach()), "token").port
    oldest, *_ = [
        stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(4)
    ]
    oldest.settimeout(HANDSHAKE_SECONDS / 2)
    while oldest.recv(64):
        pass
    with closing(MirrorClient(AgentAddress("", "127.0.0.1", port), "token")) as client:
        assert len(client.map(Key(0, 0, 0), 4096)) == 4096


@pytest.mark.parametrize(
    ("controller", "limit", "use", "prefix"),
    [("", "max", "current", ""), ("memory", "limit_in_bytes", "usage_in_bytes", "total_")],
)
def test_the_budget_is_what_the_cgroup_has_left(
    tmp_path, monkeypatch, controller, limit, use, prefix
):
    files = {
        "proc/self/cgroup": f"3:cpu:/job\n0:{controller}:/job/step\n",
        f"sys/fs/cgroup/{controller}/job/memory.{limit}": "1000\n",
        f"sys/fs/cgroup/{controller}/job/memory.{use}": "900\n",
        f"sys/fs/cgroup/{controller}/job/memory.stat": f"{prefix}inactive_file 200\nshmem 50\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(budget, "_ROOT", tmp_path)
    budget.require(300, None)
    with pytest.raises(UserError, match="is available"):
        budget.require(301, None)
