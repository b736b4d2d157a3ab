"""Calls of a logger, on their way to its writer."""

import math
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch

from megatron_ntp.loggers import calls, relay
from megatron_ntp.protocol import messages as m


def test_arguments_arrive_as_a_logger_takes_them():
    artifact, logger = calls.Deferred("Artifact", "model", type="weights"), MagicMock()
    artifact.add_reference("file:///saved", checksum=False)
    values = {
        "a": torch.tensor(2.0),
        "b": math.nan,
        "c": np.arange(2),
        4: torch.float32,
        "e": artifact,
    }
    calls.loads(calls.dumps(calls.Call("run.log", (values, 7))).encode(), logger).make(logger)
    given, step = logger.run.log.call_args.args
    assert (step, given["a"], given["c"].tolist(), given["4"]) == (7, 2.0, [0, 1], "torch.float32")
    assert math.isnan(given["b"]) and given["e"] is logger.Artifact.return_value
    logger.Artifact.assert_called_once_with("model", type="weights")
    given["e"].add_reference.assert_called_once_with("file:///saved", checksum=False)


def test_only_steps_that_count_are_passed_on(monkeypatch, tmp_path):
    passed = []
    monkeypatch.setattr(relay, "Spool", lambda *_: SimpleNamespace(add=passed.append))
    loggers = relay.Relay(tmp_path, 0.0)

    def run(generation, steps):
        loggers.follow(m.Begin(generation, None, [], None, None, False))
        for step in steps:
            loggers.hear(m.Logged(generation, step, "wandb", f"{generation}:{step}"))

    run(0, [1, 2])
    loggers.follow(m.Commit(0, 1, 0, False))
    loggers.follow(m.Stop(1))
    run(1, [2, 3])
    loggers.hear(m.Logged(0, 3, "wandb", "from a rank that woke late"))
    loggers.follow(m.Exit(0))
    assert b"".join(passed).split() == [b"0:1", b"1:2", b"1:3"]
