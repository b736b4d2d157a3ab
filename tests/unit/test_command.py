"""Which differences between two nodes' command lines count."""

import pytest

from megatron_ntp.agent import command, flags

JOB = "--lr 3e-3 --split 90,5,5 --data-path 0.7 a 0.3 b --bf16 --tensorboard-dir monday"


def differences(*lines):
    first, second = (command.digests(flags.parse(line.split(), {})).items() for line in lines)
    return sorted({part for part, _ in first ^ second})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--bf16 --data_path .7 a .30 b --lr=0.003 --split 90,5,5 --local-rank 3", []),
        (f"--lr 1 {JOB} --tensorboard-dir tuesday --wandb-exp-name b", []),
        (f"{JOB} --lr 1e-1 --seed 7", ["--lr", "--seed"]),
        (f"{JOB} --data-path 0.3 b 0.7 a", ["--data-path"]),
        (JOB.replace("--bf16", "--ntp-batch-policy auto"), ["--bf16", "--ntp-batch-policy"]),
    ],
)
def test_flags_are_compared_by_their_values(line, expected):
    assert differences(JOB, line) == expected


def test_a_script_is_compared_by_its_content(tmp_path):
    for name, text in {"a.py": "one", "b.py": "one", "c.py": "two"}.items():
        (tmp_path / name).write_text(text)
    assert differences(f"{tmp_path}/a.py {JOB}", f"{tmp_path}/b.py {JOB}") == []
    assert differences(f"{tmp_path}/a.py {JOB}", f"{tmp_path}/c.py {JOB}") == [
        "the training script"
    ]
