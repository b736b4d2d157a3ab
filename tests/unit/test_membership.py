"""Only the job's members reach the mirror and the coordinator, both served here on loopback."""

import asyncio
import mmap
import socket
from contextlib import closing

import pytest

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator import terms
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.server import CoordinatorServer
from megatron_ntp.events.journal import Journal
from megatron_ntp.protocol import wire
from megatron_ntp.snapshots.store import Key, MirrorClient, MirrorError, MirrorStore


@pytest.fixture
def store():
    return MirrorStore(wire.listen("127.0.0.1"), "secret")


def connect(store, token="secret"):
    return closing(MirrorClient({"address": "127.0.0.1", "mirror_port": store.port}, token))


def snapshot(content):
    memory = mmap.mmap(-1, len(content))
    memory.write(content)
    return memory


def test_the_mirror_serves_members_only(store):
    with connect(store) as member:
        member.write(Key(0, 3, 0), snapshot(b"weights"))
        assert member.read(Key(0, 3, 0), 2, 5) == b"ights"
    with pytest.raises(wire.WrongToken):
        connect(store, "guess")


def test_a_rank_of_an_ended_epoch_cannot_overwrite_a_snapshot(store):
    with connect(store) as member:
        for slot in (0, 1):
            member.write(Key(0, 3, slot), snapshot(b"good"))
        store.keep_only(1, also=lambda key: key.slot == 0)
        with pytest.raises(MirrorError, match="epoch 0 has ended"):
            member.write(Key(0, 3, 0), snapshot(b"late"))
        assert member.read(Key(0, 3, 0), 0, 4) == b"good"
        with pytest.raises(MirrorError, match="no snapshot"):
            member.read(Key(0, 3, 1), 0, 4)


@pytest.mark.parametrize(("token", "is_admitted"), [("secret", True), ("guess", False)])
def test_the_coordinator_reads_nothing_before_the_proof(tmp_path, token, is_admitted):
    listener, roster = wire.listen("127.0.0.1"), Roster(1, 1)

    def join():
        with socket.create_connection(listener.getsockname()) as connection:
            try:
                wire.authenticate(connection, token, is_server=False)
            except wire.WrongToken:
                assert not is_admitted
            try:
                connection.sendall(wire.encode("join", node=0, shape=[1, 1], info={}, memory=None))
                return connection.recv(1024)
            except ConnectionError:
                return b""

    async def serve():
        term, config = terms.Term(0, "127.0.0.1", 0), NtpConfig(enabled=True)
        server = CoordinatorServer(
            config, roster, tmp_path, term, "secret", Journal(tmp_path), 0, False
        )
        serving = asyncio.create_task(server.serve(listener))
        try:
            return await asyncio.to_thread(join)
        finally:
            serving.cancel()

    assert (b"welcome" in asyncio.run(serve())) == is_admitted
    assert bool(roster.nodes) == is_admitted


def test_the_token_is_private_and_one_successor_wins(tmp_path):
    assert wire.job_token(tmp_path, create=True) == wire.job_token(tmp_path, create=True)
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
    first, second = terms.Term(9, "a", 1), terms.Term(10, "b", 2)
    assert terms.claim(tmp_path, first) and terms.claim(tmp_path, second)
    assert not terms.claim(tmp_path, second._replace(address="c"))
    assert terms.latest(tmp_path) == second
    assert terms.is_replaced(tmp_path, first) and not terms.is_replaced(tmp_path, second)
