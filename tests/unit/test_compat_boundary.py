"""Only compat/ patches another package, or touches its private names.

To set a public field of another package's object, such as an option in a config, is no patch.
"""

import ast
import dataclasses
import inspect
import pkgutil
from functools import cache
from pathlib import Path

import pytest

from megatron_ntp.compat import lookup

PACKAGE = Path(lookup.__file__).parents[1]
# Documented as public, whatever their spelling: `os._exit`, named tuples' members, torch's foreach.
PUBLIC = ("_exit", "_asdict", "_field_defaults", "_fields", "_make", "_replace")
PUBLIC_PREFIX = "_foreach_"
# Python documents these as there to be changed.
ASSIGNABLE = ("os.environ", "sys.argv", "sys.path", "sys.stdout", "sys.stderr")
# Objects whose attributes are settings, and the file's own instances.
SETTABLE = ("args", "self", "cls")
# Source says little of an object's type, so these classes' methods are known by name alone.
OFTEN_IN_HAND = (
    "megatron.core.distributed:DistributedDataParallel",
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup",
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer",
    "torch.utils.data:DataLoader",
)
BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller")
IMPORTERS = ("import_module", "find", "__import__")
MUTATORS = ("append", "clear", "extend", "insert", "pop", "setdefault", "update")
PATCHERS = ("unittest.mock", "mock", "pytest", "wrapt")


def is_private(name):
    is_public = name in PUBLIC or name.startswith(PUBLIC_PREFIX) or name.endswith("__")
    return name.startswith("_") and not is_public


def is_ours(dotted):
    return dotted.partition(".")[0] == PACKAGE.name


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None)


def private_strings(nodes):
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [text for text in texts if isinstance(text, str) and is_private(text)]


def owner_of_dict(node):
    """`x`, if the node is `vars(x)` or `x.__dict__`."""
    match node:
        case ast.Call(ast.Name("vars"), [owner]) | ast.Attribute(owner, "__dict__"):
            return owner


def classes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def fields_in(tree):
    """What the classes in the tree assign, to themselves or to their instances."""
    names = set()
    for cls in classes_in(tree):
        for node in cls.body:
            names.update(map(last_name, getattr(node, "targets", [getattr(node, "target", None)])))
        for node in ast.walk(cls):
            match node:
                case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                    names.add(name)
    return names


def declared_in(tree):
    methods = {getattr(node, "name", None) for cls in classes_in(tree) for node in cls.body}
    return methods | fields_in(tree)


def is_own(node):
    return ast.unparse(node) in ("self", "cls", "super()")


@cache
def sources():
    paths = (path for path in PACKAGE.rglob("*.py") if PACKAGE / "compat" not in path.parents)
    return {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(paths)}


@cache
def our_members():
    return set().union(*map(declared_in, sources().values()))


@cache
def our_fields():
    return set().union(*map(fields_in, sources().values()))


@cache
def foreign_methods():
    classes = map(pkgutil.resolve_name, OFTEN_IN_HAND)
    return {name for cls in classes for name, _ in inspect.getmembers(cls, inspect.isfunction)}


@cache
def config_fields():
    config = pkgutil.resolve_name("megatron.core.transformer:TransformerConfig")
    return {field.name for field in dataclasses.fields(config)}


class Source:
    def __init__(self, tree):
        self.nodes, self.members = list(ast.walk(tree)), declared_in(tree)
        self.classes = {cls.name: cls for cls in classes_in(tree)}
        self.functions = {n.name for n in self.nodes if isinstance(n, ast.FunctionDef)}
        self.imports, self.origins = [], {}
        for node in self.nodes:
            match node:
                case ast.Import(names):
                    for alias in names:
                        self.imports.append((node, alias.name))
                        top = alias.name.partition(".")[0]
                        self.origins[alias.asname or top] = alias.name if alias.asname else top
                case ast.ImportFrom(module, names, 0):
                    for alias in names:
                        self.imports.append((node, f"{module}.{alias.name}"))
                        self.origins[alias.asname or alias.name] = f"{module}.{alias.name}"
        for node in self.nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if origin := self.origin(value):
                        self.origins.setdefault(name, origin)

    def origin(self, node):
        """The dotted name of what the node stands for, if that is reached from an import."""
        match node:
            case ast.Name(name):
                return self.origins.get(name)
            case ast.Attribute(owner, name):
                return (origin := self.origin(owner)) and f"{origin}.{name}"
            case ast.Call(function, [ast.Constant(str(path))]) if last_name(function) in IMPORTERS:
                return path.replace(":", ".")
            case ast.Subscript(table, ast.Constant(path)) if self.origin(table) == "sys.modules":
                return path

    def is_foreign(self, node):
        return bool(origin := self.origin(node)) and not is_ours(origin)

    def foreign_bases(self, cls):
        for base in (b.value if isinstance(b, ast.Subscript) else b for b in cls.bases):
            if origin := self.origin(base):
                parents = getattr(pkgutil.resolve_name(origin), "__mro__", ())
                yield from (parent for parent in parents if not is_ours(parent.__module__))
            elif last_name(base) in self.classes:
                yield from self.foreign_bases(self.classes[last_name(base)])

    def is_function(self, node):
        match node:
            case ast.Lambda():
                return True
            case ast.Call(function):
                return last_name(function) in ("partial", "MethodType", "staticmethod")
            case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
                return name in self.functions
        return False

    def writes(self):
        """Each change to an object's attributes: its node, the object, and the name if spelt."""
        for node in self.nodes:
            match node:
                case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                    yield node, owner, name
                case ast.Call(ast.Name("setattr" | "delattr"), [owner, *_]):
                    yield node, owner, None
                case ast.Call(ast.Attribute(_, "__setattr__" | "__delattr__"), [owner, *_]):
                    yield node, owner, None
                case ast.Subscript(table, _, ast.Store() | ast.Del()) if owner_of_dict(table):
                    yield node, owner_of_dict(table), None
                case ast.Call(ast.Attribute(table, method)) if owner_of_dict(table):
                    if method in MUTATORS:
                        yield node, owner_of_dict(table), None


def imports_a_private_name(source):
    for node, dotted in source.imports:
        if not is_ours(dotted) and any(map(is_private, dotted.split("."))):
            yield node


def imports_a_patcher(source):
    for node, dotted in source.imports:
        if any(f"{dotted}.".startswith(f"{patcher}.") for patcher in PATCHERS):
            yield node


def uses_a_private_name(source):
    for node in source.nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            known = source.members | (our_members() if is_own(node.value) else set())
            if source.is_foreign(node.value) or node.attr not in known:
                yield node


def spells_a_private_name(source):
    for node in source.nodes:
        match node:
            case ast.Call(function, arguments) if last_name(function) in BY_NAME:
                keys = arguments
            case ast.Call(ast.Attribute(table), arguments) if owner_of_dict(table):
                keys = arguments
            case ast.Subscript(table, key) if owner_of_dict(table):
                keys = [key]
            case _:
                continue
        if set(private_strings(keys)) - source.members:
            yield node


def overrides_or_inherits_a_private_member(source):
    for cls in source.classes.values():
        used = {n.attr for n in ast.walk(cls) if isinstance(n, ast.Attribute) and is_own(n.value)}
        if names := [name for name in declared_in(cls) | used if name and is_private(name)]:
            for base in source.foreign_bases(cls):
                if any(lookup.class_has(base, name) for name in names):
                    yield cls
                    break


def assigns_into_an_import(source):
    for node, owner, _ in source.writes():
        if source.is_foreign(owner) and source.origin(node) not in ASSIGNABLE:
            yield node


def changes_an_imported_table(source):
    for node in source.nodes:
        match node:
            case ast.Subscript(table, _, ast.Store() | ast.Del()):
                pass
            case ast.Call(ast.Attribute(table, method)) if method in MUTATORS:
                if "." not in (source.origin(table) or ""):
                    continue  # a package's function, such as `numpy.append`
            case _:
                continue
        if source.is_foreign(table) and source.origin(table) not in ASSIGNABLE:
            yield node


def rewrites_an_object(source):
    """By a name that cannot be checked here, or by changing what it is."""
    for node, owner, name in source.writes():
        is_unchecked = name is None and ast.unparse(owner) not in SETTABLE
        if is_unchecked or name in ("__class__", "__dict__", "__bases__"):
            yield node


def replaces_a_method(source):
    values = {}
    for node in (node for node in source.nodes if isinstance(node, ast.Assign)):
        for target in node.targets:
            values[target] = node.value
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                values.update(zip(target.elts, node.value.elts, strict=False))
    for node, owner, name in source.writes():
        if name and ast.unparse(owner) not in SETTABLE:
            is_a_field = name in our_fields() | config_fields()
            if name in foreign_methods() or (
                source.is_function(values.get(node)) and not is_a_field
            ):
                yield node


BAD = {
    imports_a_private_name: [
        "from megatron.training.initialize import _set_random_seed",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
    ],
    imports_a_patcher: [
        "from unittest import mock\nmock.patch('torch.save', save).start()",
        "from unittest.mock import patch",
        "import unittest.mock",
    ],
    uses_a_private_name: [
        "iterator._shutdown_workers()",
        "args._is_global_batch_size_explicitly_specified = False",
        "import atexit\nclass A:\n def _run_exitfuncs(self): atexit._run_exitfuncs()",
        "class A(Module):\n def f(self): return self._forward_hooks",
    ],
    spells_a_private_name: [
        "getattr(loader, '_get_iterator')",
        "hasattr(optimizer, '_copy_main_params_to_model_params')",
        "vars(parser)['_actions']",
        "parser.__dict__.get('_actions')",
        "operator.attrgetter('_actions')(parser)",
    ],
    overrides_or_inherits_a_private_member: [
        "import threading\nclass A(threading.Thread):\n def f(self): return self._started",
        "from torch import nn\nclass A(nn.Linear):\n def _apply(self): ...",
        "import threading\nclass A(threading.Thread):\n def f(self): self._target = None",
        "from megatron_ntp.config import Parser\nclass A(Parser):\n def _print_message(self): ...",
        "import argparse\nclass A(argparse.Action): ...\nclass B(A):\n def _get_args(self): ...",
    ],
    assigns_into_an_import: [
        "import argparse\nargparse.ArgumentParser.error = fail",
        "from megatron.training import training\ntraining.train_step = step",
        "import torch.distributed as dist\nc10d = dist.distributed_c10d\nc10d.Work.wait = wait",
        "importlib.import_module('megatron.core.optimizer').Adam = Adam",
        "import torch\ndel torch.cuda.Event",
        "import sys\nsys.modules['torch'].save = save",
    ],
    changes_an_imported_table: [
        "import sys\nsys.modules['apex'] = None",
        "import sys\nsys.modules.pop('apex')",
        "from megatron.core import optimizer\noptimizer.BY_NAME['adam'] = Adam",
        "from sys import meta_path\nmeta_path.insert(0, finder)",
    ],
    rewrites_an_object: [
        "setattr(optimizer, 'step', step)",
        "object.__setattr__(request, 'preload_fn', preload)",
        "chunk.__class__ = Other",
        "setattr(optimizer, name, value)",
        "vars(chunk).clear()",
        "chunk.__dict__['forward'] = forward",
    ],
    replaces_a_method: [
        "optimizer.step = given",
        "module.forward = given",
        "writer.close = lambda: None",  # though classes of ours have a method of that name
        "group.start_grad_sync, other = given",
        "self.rotary.get_rotary_seq_len = lambda: 0",
        "builder.is_built_on_rank = partial(bool, 1)",
        "def mine(): ...\nsampler.draw_next, other = mine, 0",
    ],
}
GOOD = """
import numpy, os, sys, torch
sys.path.insert(0, numpy.append(a, b))
os.environ["A"] = sys.argv = args.rank = args.load = None
config.grad_scale_func = lambda loss: loss
weight.sequence_parallel = True
setattr(args, name, vars(args).setdefault(name, key._replace(slot=0)))
torch._foreach_copy_(a, b), os._exit(1)
class Ours(torch.nn.Module):
    def _tiles(self, other):
        self._done = self.forward = other._tiles()
"""


@pytest.mark.parametrize("rule", BAD)
def test_nothing_outside_compat(rule):
    found = [
        f"{path}:{node.lineno}: {ast.unparse(node).splitlines()[0]}"
        for path, tree in sources().items()
        for node in rule(Source(tree))
    ]
    assert not found, "give each a function in compat/:\n" + "\n".join(found)


@pytest.mark.parametrize("rule", BAD)
def test_a_rule_finds_what_it_is_for_and_nothing_harmless(rule):
    assert [text for text in BAD[rule] if not list(rule(Source(ast.parse(text))))] == []
    assert not list(rule(Source(ast.parse(GOOD))))
