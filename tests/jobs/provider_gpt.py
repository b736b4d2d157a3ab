"""A training script in the older style, which builds its model itself."""

from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import core_transformer_config_from_args, parse_and_validate_args

from megatron_ntp.trainers.megatron_lm.pretrain_gpt import build_datasets, forward_step


def model_provider(config=None, **place):
    args = get_args()
    config = config or core_transformer_config_from_args(args)
    return GPTModel(config, get_gpt_layer_local_spec(), args.vocab_size, args.seq_length, **place)


pretrain(
    pretrain_cfg_container_from_args(parse_and_validate_args()),
    build_datasets,
    ModelType.encoder_or_decoder,
    forward_step,
    model_provider=model_provider,
)
