"""The stand-ins for `mamba_ssm` and `fla` give their packages' own outputs and gradients."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest

import warm

RELEASED = Path(warm.release_environment("mixers")["PYTHONPATH"])
pytestmark = pytest.mark.skipif(not RELEASED.exists(), reason="run `make setup-tests`")


def both(name):
    """The stand-in's module, and the released one, whose packages' `__init__` would want CUDA."""
    stand_in, (top, *inner) = importlib.import_module(name), name.split(".")
    for loaded in [each for each in sys.modules if each.partition(".")[0] == top]:
        del sys.modules[loaded]
    for package in (top, f"{top}.ops", f"{top}.modules", f"{top}.{inner[0]}"):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(RELEASED.joinpath(*package.split(".")))]
    sys.modules[top].__version__ = ""
    return stand_in, importlib.import_module(name)


def assert_alike(ours, theirs, *shapes):
    import torch

    torch.manual_seed(0)
    inputs, results = [torch.randn(shape, requires_grad=True) for shape in shapes], []
    for function in (ours, theirs):
        output = function(*inputs)
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        results.append([output, *torch.autograd.grad(output, inputs, weights)])
    for mine, expected in zip(*results, strict=True):
        assert (mine - expected).norm() < 1e-4 * expected.norm()


def convolve(inputs, weight, bias):
    """By the definition that causal_conv1d's README gives of its kernel."""
    import torch.nn.functional as F

    padded = F.conv1d(inputs.mT, weight[:, None], bias, padding=3, groups=len(weight))
    return F.silu(padded[..., : inputs.size(1)]).mT


def compare_scans():
    stand_in, released = both("mamba_ssm.ops.triton.ssd_combined")
    heads, size, groups, state = 4, 16, 2, 16
    inner, channels = heads * size, heads * size + 2 * groups * state

    def ours(projected, weight, bias, dt_bias, a_log, d):
        return stand_in.mamba_split_conv1d_scan_combined(
            projected, weight, bias, dt_bias, -a_log.exp(), d, 16, headdim=size, ngroups=groups
        )

    def theirs(projected, weight, bias, dt_bias, a_log, d):
        z, mixed, dt = projected.split([inner, channels, heads], -1)
        x, b, c = convolve(mixed, weight, bias).split([inner, groups * state, groups * state], -1)
        x, z = (each.unflatten(-1, (heads, size)).contiguous() for each in (x, z))
        b, c = (each.unflatten(-1, (groups, state)).contiguous() for each in (b, c))
        return released.mamba_chunk_scan_combined(
            x, dt, -a_log.exp(), b, c, 16, D=d, z=z, dt_bias=dt_bias, dt_softplus=True
        ).flatten(2)

    projected = (1, 27, inner + channels + heads)
    assert_alike(ours, theirs, projected, (channels, 4), channels, heads, heads, heads)


def compare_norms():
    stand_in, released = both("mamba_ssm.ops.triton.layernorm_gated")

    def with_weight(module):
        import torch

        norm = module.RMSNorm(24, group_size=8, norm_before_gate=False)
        return lambda x, weight: torch.func.functional_call(norm, {"weight": weight}, x)

    assert_alike(with_weight(stand_in), with_weight(released), (5, 2, 24), 24)


def compare_delta_rules():
    import torch.nn.functional as F

    stand_in = importlib.import_module("fla.ops.gated_delta_rule")
    naive = {}
    exec((RELEASED / "fla/ops/gated_delta_rule/naive.py").read_text(), naive)

    def through(rule):
        def call(q, k, v, g, beta):
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
            return rule(q=q, k=k, v=v, g=-F.softplus(g), beta=beta.sigmoid())[0]

        return call

    rules = stand_in.chunk_gated_delta_rule, naive["naive_recurrent_gated_delta_rule"]
    keys, gates = (2, 70, 3, 8), (2, 70, 3)
    assert_alike(*map(through, rules), keys, keys, (2, 70, 3, 4), gates, gates)


def compare_l2_norms():
    assert_alike(*(module.l2norm for module in both("fla.modules.l2norm")), (2, 5, 3, 16))


def compare_convolutions():
    def through(module):
        return lambda *tensors: module.causal_conv1d(*tensors, activation="silu")[0]

    assert_alike(*map(through, both("fla.modules.convolution")), (2, 11, 16), (16, 4), 16)


@pytest.mark.parametrize(
    "compare",
    [compare_scans, compare_norms, compare_delta_rules, compare_l2_norms, compare_convolutions],
)
def test_a_stand_in_computes_what_its_package_does(compare):
    assert warm.run_together(compare, [()], on_gpu=True)
