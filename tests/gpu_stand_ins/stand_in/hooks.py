"""Callbacks around the import of a module, so that a process pays only for what it uses."""

import importlib.util
import sys
from collections import defaultdict

_before, _after = defaultdict(list), defaultdict(list)


def before_import(name, callback):
    _before[name].append(callback)


def after_import(name, callback):
    """`callback` gets the module."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        _after[name].append(callback)


class _Loader:
    def __init__(self, loader):
        self._loader = loader

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        for callback in _before.pop(name, ()):
            callback()
        self._loader.exec_module(module)
        for callback in _after.pop(name, ()):
            callback(sys.modules[name])


class _Finder:
    def __init__(self):
        self._searching = set()

    def find_spec(self, name, path=None, target=None):
        if name in self._searching or not (name in _before or name in _after):
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec:
            spec.loader = _Loader(spec.loader)
        return spec


sys.meta_path.insert(0, _Finder())
