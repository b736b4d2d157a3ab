"""One question to a running job, from outside it."""

import socket
from pathlib import Path

from megatron_ntp.errors import UserError
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import token, wire


def ask(term: m.Term | None, log_dir: Path, question: m.Opening) -> m.Reply:
    """`term` is the latest in the log directory. A refusal is raised."""
    if term is None:
        raise UserError(f"no job has used {log_dir} as its --ntp-log-dir")
    job_token = token.job_token(log_dir)
    try:
        with socket.create_connection(term.seat, token.HANDSHAKE_SECONDS) as server:
            token.authenticate(server, job_token, is_server=False)
            server.sendall(wire.OPENING.encode(question))
            reply = wire.REPLY.decode(server.makefile("rb").readline())
    except (OSError, ValueError) as error:
        raise NotRunning(f"the job of {log_dir} is not running ({error})") from error
    if isinstance(reply, m.Answer) and reply.refusal:
        raise UserError(reply.refusal)
    return reply


class NotRunning(UserError):
    """Or it is between two coordinators."""
