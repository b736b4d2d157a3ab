"""Lets Megatron-Bridge be imported without the packages that its pretraining never runs.

They are for images, diffusion, fine-tuning and quantization. Only Bridge can import them, and all
that is in them fails when a function calls it.
"""

import inspect
import sys
from abc import ABCMeta
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = (
    "datasets",
    "diffusers",
    "megatron.energon",
    "modelopt",
    "peft",
    "torchvision",
    "webdataset",
)
_ALWAYS_CALLED = (
    "get_tensor_shapes_adjust_fn_for_distillation",
    "restore_sharded_modelopt_state",
    "save_sharded_modelopt_state",
)
"""ModelOpt's. For a model that it has not converted, each does nothing and returns None."""


class _Absent(ABCMeta):
    def __getattr__(cls, name):
        return _absent(cls.__module__, name)


def _absent(module, name):
    """A class, as Bridge derives from some, and names others in annotations."""
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(cls, *args, **kwargs):
        if sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:
            raise NotImplementedError(f"{module} is not installed, so there is no {name}")
        return lambda decorated: decorated  # a default value or a decorator, in an import

    members = {"__module__": module, "__class_getitem__": lambda cls, _: cls, "__new__": refuse}
    return (lambda *args, **kwargs: None) if name in _ALWAYS_CALLED else _Absent(name, (), members)


class _Module(ModuleType):
    def __getattr__(self, name):
        setattr(self, name, value := _absent(self.__name__, name))
        return value


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if not any(f"{name}.".startswith(f"{package}.") for package in _ABSENT):
            return None
        frame = sys._getframe(1)
        while frame.f_globals["__name__"].startswith(("importlib", "stand_in", "wrapt")):
            frame = frame.f_back
        is_for_bridge = frame.f_globals["__name__"].startswith("megatron.bridge")
        return ModuleSpec(name, self, is_package=True) if is_for_bridge else None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


def install():
    import transformers.modeling_utils  # noqa: F401  # first, so that it finds them absent

    sys.meta_path.append(_Finder())
