"""Follows the entries of a dictionary that someone else's code changes as the job trains."""

from collections.abc import Callable, MutableMapping
from typing import Any

from megatron_ntp import values

type Changes = dict[str, Any]
"""Each changed entry as it is written, with `_DELETED` for one that is gone."""

_DELETED = b""


class Variables:
    """Only entries that have changed are carried, so the others can differ from rank to rank."""

    def __init__(
        self,
        entries: MutableMapping[Any, Any],
        most_items: int,
        leave_out: tuple[str, ...] = (),
        if_not_plain: Callable[[str, values.NotPlain], None] = lambda name, why: None,
    ) -> None:
        """An entry that is not plain, or has over `most_items`, is left as it is."""
        self._entries, self._most_items, self._leave_out = entries, most_items, leave_out
        self._not_plain: dict[str, int] = {}
        self._if_not_plain: Callable[[str, values.NotPlain], None] = lambda name, why: None
        self._at_first = self._written()
        self._if_not_plain = if_not_plain

    def _written(self) -> dict[str, Any]:
        written = {}
        for name, value in self._entries.items():
            if type(name) is not str or name in self._leave_out:
                continue
            if type(value) in values.SCALARS:
                written[name] = value
            elif self._not_plain.get(name) != id(value):
                try:
                    written[name] = values.dumps(value, self._most_items)
                except values.NotPlain as why:
                    self._not_plain[name] = id(value)
                    self._if_not_plain(name, why)
        return written

    def changes(self) -> Changes:
        now = self._written()
        changed = {name: now[name] for name in now if self._at_first.get(name, ...) != now[name]}
        return changed | {name: _DELETED for name in self._at_first if name not in self._entries}

    def apply(self, changes: Changes) -> None:
        """Also undoes the changes that are not among these."""
        now, wanted = self._written(), self._at_first | changes
        for name in now.keys() | wanted.keys():
            value = wanted.get(name, _DELETED)
            is_left_alone = name in self._entries and name not in now and name not in changes
            if is_left_alone or now.get(name, ...) == value:
                continue
            if value == _DELETED:
                self._entries.pop(name, None)
            else:
                self._entries[name] = values.loads(value) if isinstance(value, bytes) else value
