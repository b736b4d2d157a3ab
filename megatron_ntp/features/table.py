"""What follows from the table of Megatron's features, whose rows are in the two modules below.

`check` and `run` take their verdicts from it, and `scripts/feature_tables.py` writes it into the
docs. It imports neither torch nor Megatron.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.features.rows import Same, Supported, Unsupported
from megatron_ntp.features.supported import SUPPORTED
from megatron_ntp.features.unsupported import UNSUPPORTED
from megatron_ntp.layout.cuts import PLAIN, Build

FEATURES = [*SUPPORTED, *UNSUPPORTED]


def unsupported(flag: str) -> Unsupported | None:
    return next((row for row in UNSUPPORTED if row.has(flag)), None)


def _options(rows: Iterable[Supported], build: Build) -> dict[str, Any]:
    changes = (row.degraded for row in rows if not row.unless(build))
    lists = (change.options for change in changes if not isinstance(change, Same))
    return {name: value for options in lists for name, value in options.items()}


def degraded_options(build: Build = PLAIN) -> dict[str, Any]:
    return _options(SUPPORTED, build)


def narrow_options(build: Build) -> dict[str, Any]:
    """For any team that has not the shape of the job's launch."""
    return _options((row for row in SUPPORTED if row.needs_nominal_shape), build)


def set_options(options: Mapping[str, Any], *configs: Any) -> None:
    """Sets each in whichever of Megatron's configs has a field of that name."""
    for config in configs:
        own = (name for name in options if name in vars(config) or hasattr(type(config), name))
        set_attributes(config, **{name: options[name] for name in own})


def reset_global_state(args: Any) -> None:
    for reset in (row.reset for row in SUPPORTED if row.reset):
        if not reset.is_retained and (reset.only_with is None or getattr(args, reset.only_with)):
            reset.clear()


def reset_retained_state() -> None:
    for reset in (row.reset for row in SUPPORTED if row.reset):
        if reset.is_retained:
            reset.clear()
