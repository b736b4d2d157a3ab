"""Each uneven layer against the same layer unsharded, on outputs and gradients."""

import os

import pytest

import warm

SEQUENCE, BATCH, VOCAB = 10, 2, 53
LLAMA = {"gated_linear_unit": True, "normalization": "RMSNorm", "add_bias_linear": False}
MODELS = [
    {},
    {"sequence_parallel": True, "num_query_groups": 1},
    {"num_query_groups": 4, "qk_layernorm": True, "gated_linear_unit": True},
    {"num_query_groups": 2, "sequence_parallel": True, "rope": True, "tied": False, **LLAMA},
]
LAYERS = ["embedding", "self_attention", "linear_qkv", "linear_fc1", "mlp", "output_layer"]


def form_groups(degree):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(degree, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def build(model_class, degree, implementation, rope=False, tied=True, **options):
    from megatron.core.models.gpt import gpt_layer_specs as specs
    from megatron.core.transformer import TransformerConfig

    from megatron_ntp import device

    sequence_parallel = options.pop("sequence_parallel", False)
    shape = {"hidden_size": 64, "num_attention_heads": 8, "ffn_hidden_size": 46}
    config = TransformerConfig(
        num_layers=1, hidden_dropout=0, attention_dropout=0, **shape, **options
    )
    config.sequence_parallel = sequence_parallel and degree > 1
    spec = (
        specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
        if (implementation == "transformer_engine")
        else specs.get_gpt_layer_local_spec(
            qk_layernorm=config.qk_layernorm, normalization=config.normalization
        )
    )
    model = model_class.__new__(model_class)
    model.tokens, model.expert_loads = SEQUENCE, {}
    model.__init__(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=VOCAB,
        max_sequence_length=SEQUENCE,
        position_embedding_type="rope" if rope else "learned_absolute",
        share_embeddings_and_output_weights=tied,
    )
    return model.to(device.current())


def run(model):
    """The loss and each layer's output, after a backward pass."""
    import torch

    from megatron_ntp import device

    outputs = {}
    for name, module in model.named_modules():
        if (layer := name.rpartition(".")[2]) in LAYERS:

            def keep(_, inputs, output, layer=layer):
                outputs[layer] = (
                    (output[0] if isinstance(output, tuple) else output).detach().clone()
                )

            module.register_forward_hook(keep)
    shape = BATCH, SEQUENCE + 1
    tokens = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(2))
    tokens = tokens.to(device.current())
    positions = torch.arange(SEQUENCE, device=device.current()).expand(BATCH, -1)
    loss = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    loss.sum().backward()
    return loss.detach(), outputs


def share_of(parameter):
    import torch

    rows = [index for start, stop in parameter.ntp_spans for index in range(start, stop)]
    return torch.tensor(rows, dtype=torch.long, device=parameter.device)


def unsharded(implementation, options):
    """Random parameters with their gradients, the loss, and each layer's output."""
    import torch
    from megatron.core.models.gpt import GPTModel

    whole = build(GPTModel, 1, implementation, **options)
    generator, parameters = torch.Generator().manual_seed(3), dict(whole.named_parameters())
    for parameter in parameters.values():
        parameter.data.copy_(0.3 * torch.randn(parameter.shape, generator=generator))
    return parameters, *run(whole)


def compare(degree, implementation, options, reference, expected_loss, expected):
    import torch
    import torch.distributed as dist

    from megatron_ntp.model.language_model import UnevenGPTModel

    def assert_close(ours, theirs, what):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=lambda m: f"{what}: {m}")

    uneven = build(UnevenGPTModel, degree, implementation, **options)
    for name, parameter in uneven.named_parameters():
        values = reference[name].data
        if hasattr(parameter, "ntp_spans"):
            values = values.index_select(parameter.partition_dim, share_of(parameter))
        parameter.data[: len(values)].copy_(values)
    loss, outputs = run(uneven)
    assert_close(loss, expected_loss, "cross-entropy")

    layer = uneven.decoder.layers[0]
    split_by = {
        "linear_qkv": layer.self_attention.linear_qkv.weight,
        "linear_fc1": layer.mlp.linear_fc1.weight,
        "output_layer": uneven.embedding.word_embeddings.weight,
    }
    for name in LAYERS:
        ours, theirs = outputs[name], expected[name]
        if name in split_by:
            theirs = theirs.index_select(2, share_of(split_by[name]))
        elif uneven.config.sequence_parallel:
            theirs = theirs[dist.get_rank() * len(ours) :][: len(ours)]
        assert_close(ours[: len(theirs), :, : theirs.size(2)], theirs, name)

    for name, parameter in uneven.named_parameters():
        gradient = parameter.grad
        is_partial = "q_layernorm" in name or "k_layernorm" in name
        is_partial |= getattr(parameter, "sequence_parallel", False)
        if is_split := hasattr(parameter, "ntp_spans"):
            share, dim = share_of(parameter), parameter.partition_dim
            assert not gradient.narrow(dim, len(share), gradient.size(dim) - len(share)).any()
            real = gradient.narrow(dim, 0, len(share))
            gradient = torch.zeros_like(reference[name]).index_add(dim, share, real)
        if is_split or is_partial:
            dist.all_reduce(gradient)
        assert_close(gradient, reference[name].grad, f"gradient of {name}")


def one_rank(rank, degree, implementation, rendezvous):
    os.environ.update(LOCAL_WORLD_SIZE=str(degree), NVIDIA_TF32_OVERRIDE="0")
    import torch.distributed as dist

    from megatron_ntp import device
    from megatron_ntp.trainers.megatron_lm.fallbacks import Fallbacks

    device.select(rank)
    Fallbacks(announce=False)
    dist.init_process_group(device.backend(), f"file://{rendezvous}", rank=rank, world_size=degree)
    # Forming groups costs more than these models do, so it is done once for each degree.
    form_groups(1)
    wholes = [unsharded(implementation, options) for options in MODELS]
    form_groups(degree)
    for options, whole in zip(MODELS, wholes, strict=True):
        compare(degree, implementation, options, *whole)


@pytest.mark.parametrize(
    ("implementation", "degree"),
    [*(("local", n) for n in (1, 2, 3, 7)), *(("transformer_engine", n) for n in (3, 7))],
)
def test_uneven_layers_match_unsharded_ones(implementation, degree, tmp_path):
    ranks = [(rank, degree, implementation, tmp_path / "rendezvous") for rank in range(degree)]
    assert warm.run_together(one_rank, ranks, on_gpu=implementation != "local")
