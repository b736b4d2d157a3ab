"""Only the job's members reach the mirror, which is served here on loopback."""

import shutil
from contextlib import closing

import pytest

from megatron_ntp.coordinator import terms
from megatron_ntp.layout.mirror import Key
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import AgentAddress, Term
from megatron_ntp.protocol.token import WrongToken, job_token
from megatron_ntp.snapshots.store import MirrorClient, MirrorError, MirrorStore


@pytest.fixture
def store():
    return MirrorStore(wire.listen("127.0.0.1"), "secret")


def connect(store, token="secret"):
    return closing(MirrorClient(AgentAddress("", "127.0.0.1", store.port), token))


def test_the_mirror_serves_members_only(store):
    with connect(store) as member:
        member.write(Key(0, 3, 0), 7, [b"weights"])
        assert member.read(Key(0, 3, 0), 2, 5) == b"ights"
    with pytest.raises(WrongToken):
        connect(store, "guess")


def test_a_rank_of_an_ended_generation_cannot_overwrite_a_snapshot(store):
    with connect(store) as member:
        for slot in (0, 1):
            member.write(Key(0, 3, slot), 4, [b"good"])
        store.keep_only(lambda key: key.slot == 0, 1, goes_on=lambda rank: False)
        with pytest.raises(MirrorError, match="generation 0 has ended"):
            member.write(Key(0, 3, 0), 4, [b"late"])
        assert member.read(Key(0, 3, 0), 0, 4) == b"good"
        with pytest.raises(MirrorError, match="no snapshot"):
            member.read(Key(0, 3, 1), 0, 4)


def test_the_token_is_private_and_one_successor_wins(tmp_path):
    assert job_token(tmp_path, create=True) == job_token(tmp_path, create=True)
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
    first, second = Term(9, "a", 1), Term(10, "b", 2)
    assert terms.claim(tmp_path, first) and terms.claim(tmp_path, second)
    assert not terms.claim(tmp_path, second._replace(address="c"))
    assert terms.latest(tmp_path) == second


def test_one_half_wins_a_tie_and_an_emptied_directory_breaks_none(tmp_path):
    token = job_token(tmp_path, create=True)
    incumbent, successor = Term(3, "a", 1), Term(4, "b", 2)
    assert terms.break_tie(tmp_path, incumbent, token)
    assert terms.break_tie(tmp_path, incumbent, token), "as after an error in mid-claim"
    assert not terms.break_tie(tmp_path, successor, token)
    shutil.rmtree(tmp_path)
    with pytest.raises(OSError):
        terms.break_tie(tmp_path, successor, token)
    terms.keep(tmp_path, incumbent.next, token)
    assert not terms.break_tie(tmp_path, successor, token)
