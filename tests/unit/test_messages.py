"""The protocol is what `messages.py` declares, and mypy holds senders and receivers to it."""

import re
import shutil
from pathlib import Path
from typing import TypeAliasType, get_args

from mypy import api as mypy

import megatron_ntp
from megatron_ntp.protocol import messages as m

PACKAGE = Path(megatron_ntp.__file__).parent

MISTAKES = """\
from typing import assert_never
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol.link import Link

def send(link: Link, commit: m.Commit, reply: m.Reply) -> None:
    link.send(m.Saved(iteration=1, seconds=0.5))
    link.send(m.Saved(iteration=1, secs=0.5))  # call-arg
    link.send(m.Saved(iteration=1))  # call-arg
    link.send(m.Saved(iteration="1", seconds=0.5))  # arg-type
    link.send(m.ErrorReport(0, "gremlin", ""))  # arg-type
    link.send(commit)  # arg-type
    print(commit.epoch)  # attr-defined
    if not isinstance(reply, m.Welcome):
        assert_never(reply)  # arg-type
"""


def members(kind):
    if isinstance(kind, TypeAliasType):
        return members(kind.__value__)
    return set().union(*map(members, get_args(kind))) if get_args(kind) else {kind}


def test_every_message_is_declared_in_one_file_with_who_sends_it():
    unions = [kind for kind in vars(m).values() if isinstance(kind, TypeAliasType)]
    routed = set().union(*map(members, unions)) | {m.Access}  # a rank's one request to a store
    assert set(m.Message.__subclasses__()) <= routed
    sources = {path.name: path.read_text() for path in PACKAGE.rglob("*.py")}
    declaration = re.compile(r"^class \w+\((\w+\.)?Message\b", re.MULTILINE)
    assert [name for name, text in sources.items() if declaration.search(text)] == ["messages.py"]


def test_mypy_finds_a_wrong_field_a_wrong_direction_and_an_unhandled_message(tmp_path, monkeypatch):
    # Without the package's own __init__, which would bring in all of torch.
    shutil.copytree(PACKAGE, tmp_path / "megatron_ntp", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "megatron_ntp/__init__.py").write_text("")
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    monkeypatch.chdir(tmp_path)
    output, _, _ = mypy.run(["mistakes.py"])
    found = set(re.findall(r"^mistakes.py:(\d+): error: .*\[(\S+)\]$", output, re.MULTILINE))
    lines = enumerate(MISTAKES.splitlines(), 1)
    assert found == {(str(n), line.split("# ")[1]) for n, line in lines if "# " in line}
