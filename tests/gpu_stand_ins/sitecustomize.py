"""Puts each stand-in in place as its library is imported. See `scripts/as_on_gpu`."""

import importlib
import sys

from stand_in import hooks, te


def _under(name):
    return importlib.import_module(f"stand_in.{name}")


def _import_once(zygote):
    """No CUDA starts here, so ranks can share one import of Megatron, and its memory."""
    start = zygote.start
    zygote.start = lambda env, imports_once, directory: start(env, True, directory)


def _probe_lightly(health):
    """A GPU's speed probe would take a CPU minutes, and cores that ranks share seem to straggle."""
    health._PROBE_SIZE, health.STRAGGLER_SCORE = 64, 0


def _name_soap_as_in_the_next_release(soap):
    """Megatron 0.21 imports it by the name that it has in 0.4, which PyPI does not have."""
    sys.modules["emerging_optimizers.legacy_soap"] = soap


hooks.after_import("emerging_optimizers.soap", _name_soap_as_in_the_next_release)
hooks.after_import("emerging_optimizers", lambda _: __import__("emerging_optimizers.soap"))
hooks.after_import("torch", lambda torch: (_under("cuda").install(), _under("nccl").install()))
hooks.after_import("pynvml", lambda pynvml: _under("nvml").install(pynvml))
hooks.after_import("megatron_ntp.agent.zygote", _import_once)
hooks.after_import("megatron_ntp.device.health", _probe_lightly)
hooks.before_import("megatron.bridge", lambda: _under("bridge").install())
te.install()
