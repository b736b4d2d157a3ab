"""Who coordinates: whoever created the highest-numbered `coordinator.N` in the log directory.

Creating a file is atomic, so one successor wins; and a coordinator that finds a higher number than
its own has been replaced, and must touch nothing more.
"""

import json
from pathlib import Path

from megatron_ntp.protocol.messages import Term
from megatron_ntp.protocol.token import publish


def _path(log_dir: Path, number: int) -> Path:
    return log_dir / f"coordinator.{number}"


def latest(log_dir: Path) -> Term | None:
    numbers = [int(p.suffix[1:]) for p in log_dir.glob("coordinator.*") if p.suffix[1:].isdigit()]
    return Term(*json.loads(_path(log_dir, max(numbers)).read_text())) if numbers else None


def claim(log_dir: Path, term: Term) -> bool:
    return publish(_path(log_dir, term.number), json.dumps(term))


def is_replaced(log_dir: Path, term: Term) -> bool:
    return _path(log_dir, term.number + 1).exists()
