"""What the table of splitters accepts, at start-up and on a degraded replica."""

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.spec_utils import ModuleSpec

from megatron_ntp.errors import UserError
from megatron_ntp.model import spec
from megatron_ntp.model.audit import audit

LAYER = "decoder.layers.0"


def module(name, package="megatron.core"):
    return type(name, (torch.nn.Module,), {"__module__": package})()


def model_with(path, part):
    """Megatron's layers down to `path`, which is below a `TransformerLayer`."""
    model = GPTModel.__new__(GPTModel)
    torch.nn.Module.__init__(model)
    model.set_submodule("decoder", module("TransformerBlock"))
    model.set_submodule("decoder.layers", torch.nn.ModuleList([module("TransformerLayer")]))
    model.set_submodule(f"{LAYER}.self_attention", module("SelfAttention"))
    model.set_submodule(f"{LAYER}.mlp", module("MoELayer"))
    model.set_submodule(f"{LAYER}.mlp.experts", module("TEGroupedMLP"))
    part.weight = torch.nn.Parameter(torch.zeros(1))
    model.set_submodule(f"{LAYER}.{path}", part)
    return model


@pytest.mark.parametrize(
    ("path", "known", "unknown"),
    [
        ("self_attention.linear_qkv", "TELayerNormColumnParallelLinear", "RowParallelLinear"),
        ("self_attention.linear_kv_down_proj", "TELinear", "ColumnParallelLinear"),
        ("mlp.router", "TopKRouter", "InferenceTopKRouter"),
        ("mlp.experts.linear_fc2", "TERowParallelGroupedLinear", "TEColumnParallelGroupedLinear"),
    ],
)
def test_a_layer_passes_only_as_a_known_type_from_a_known_package(path, known, unknown):
    audit(model_with(path, module(known)))
    for part in module(unknown), module(known, "my_fork"):
        with pytest.raises(UserError, match=f"cannot split the layer {LAYER}.{path} "):
            audit(model_with(path, part))


def test_a_weight_that_no_splitter_knows_is_refused():
    with pytest.raises(UserError, match=f"the tensor {LAYER}.self_attention.gate.weight"):
        audit(model_with("self_attention.gate", module("ColumnParallelLinear")))


def test_one_new_row_is_enough_for_the_audit_and_the_split(monkeypatch):
    gated = module("GatedAttention")
    model, stock = model_with("self_attention", gated), ModuleSpec(type(gated))
    gated.gate, gated.weight = torch.nn.Linear(1, 1), None
    for refuses in (lambda: audit(model), lambda: spec.uneven_spec(stock, None)):
        with pytest.raises(UserError, match=r"cannot split the layer .*GatedAttention"):
            refuses()

    place = spec.SPLITTERS["SelfAttention"].place
    row = spec.Splitter(split=lambda *given: given, place=place, weights="gate")
    monkeypatch.setitem(spec.SPLITTERS, "GatedAttention", row)
    audit(model)
    assert spec.uneven_spec(stock, "target") == (stock, "target")
