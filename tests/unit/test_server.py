"""The coordinator's server on loopback, with the tests in the part of its agents."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

import pytest
from msgspec.structs import replace

from megatron_ntp.agent import environment, flags
from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.election import Election
from megatron_ntp.coordinator.lease import Lease
from megatron_ntp.coordinator.listener import Listener
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.server import CoordinatorServer
from megatron_ntp.events.journal import Journal
from megatron_ntp.loggers.relay import Relay
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire

ADDRESS = m.AgentAddress("node", "127.0.0.1", 1)


def join(agent):
    return wire.OPENING.encode(m.Join(m.VERSION, agent, 2, 1, ADDRESS, 1 + agent))


@asynccontextmanager
async def serving(directory):
    listener, term, writers = wire.listen("127.0.0.1"), m.Term(0, "127.0.0.1", 0), []
    config, journal = NtpConfig(enabled=True), Journal(directory)
    election = Election(Lease(term, config.hang_timeout), directory, "secret", config.hang_timeout)
    election.probe = lambda seat: None  # these agents have no port
    server = CoordinatorServer(config, Roster(2, 1), election, journal, 1, {}, Relay(directory, 0))
    await (port := Listener(listener, "secret", patience=1)).open()
    port.lead_to(server.greet)
    task = asyncio.create_task(server.serve())

    async def connect(opening, secret="secret"):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        with suppress(token.WrongToken):
            await token.authenticate_stream(reader, writer, secret, is_server=False)
        writer.write(opening)
        return await wire.REPLY.read(reader), reader, writer

    try:
        async with asyncio.timeout(20):
            yield server, connect
    finally:
        task.cancel()
        port.close()
        for writer in writers:
            writer.close()


@pytest.mark.parametrize(("secret", "is_admitted"), [("secret", True), ("guess", False)])
def test_nothing_is_read_before_the_proof(tmp_path, secret, is_admitted):
    async def run():
        async with serving(tmp_path) as (server, connect):
            reply, _, _ = await connect(join(0), secret)
            assert isinstance(reply, m.Welcome) if is_admitted else reply is None
            assert bool(server.coordinator.roster.addresses) == is_admitted

    asyncio.run(run())


def test_a_task_that_rejoins_is_told_the_local_rank_of_the_lost_one(tmp_path):
    async def run():
        async with serving(tmp_path) as (server, connect):
            await connect(join(0))
            second = m.Join(m.VERSION, 1, 2, 1, replace(ADDRESS, first_local_rank=1), 2)
            _, _, writer = await connect(wire.OPENING.encode(second))
            writer.close()
            while not server.coordinator.roster.lost:
                await asyncio.sleep(0.01)
            alone = m.Join(m.VERSION, None, 2, 1, ADDRESS, 3, is_newcomer=True)
            return (await connect(wire.OPENING.encode(alone)))[0]

    welcome, launch = asyncio.run(run()), flags.parse([], {})
    assert (
        environment.identity(welcome.agent, launch, NtpConfig(), welcome, False)["LOCAL_RANK"]
        == "1"
    )


@pytest.mark.parametrize(
    ("opening", "version"),
    [({"type": "join", "node": 0, "shape": [2, 1]}, 0), ({"type": "new", "version": 99}, 99)],
    ids=["the first release", "a later one"],
)
def test_another_release_is_refused_with_both_versions(tmp_path, opening, version):
    async def run():
        async with serving(tmp_path) as (_, connect):
            reply, _, _ = await connect(json.dumps(opening).encode() + b"\n")
            assert f"version {m.VERSION}, and this one's is {version}" in reply.refusal

    asyncio.run(run())


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (wire.AGENT_TO_COORDINATOR.encode(m.Saved(1, 0.5)), "ZeroDivisionError"),
        (b'{"type": "died", "rank": "one"}\n', "Expected `int`, got `str`"),
        (b"garbage\n", "malformed"),
    ],
    ids=["its handler fails", "a wrong field", "no JSON"],
)
def test_an_agent_whose_message_fails_is_lost_and_can_return(tmp_path, capfd, line, error):
    async def run():
        async with serving(tmp_path) as (server, connect):
            await connect(join(0))
            _, reader, writer = await connect(join(1))
            server.coordinator.handle = lambda report: 1 / 0
            writer.write(line)
            await reader.read()
            while not server.coordinator.roster.lost:
                await asyncio.sleep(0.01)
            assert server.coordinator.roster.lost == {1}
            reply, _, _ = await connect(join(1))
            assert isinstance(reply, m.Welcome)

    asyncio.run(run())
    assert error in capfd.readouterr().err
