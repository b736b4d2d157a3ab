"""An ordinary script for Megatron-Bridge: `builder|provider|RECIPE SECTION.FIELD=VALUE ...`."""

import ast
import os
import signal
import sys
from functools import reduce
from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.bridge import recipes
from megatron.bridge.models.gpt.model_config import BridgeGPTModelConfig
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.recipes.common import _pretrain_common
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.config import TokenizerConfig
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

LAYERS = {
    "num_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "ffn_hidden_size": 96,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}
SMALL = {
    "model.seq_length": 27,
    "model.hidden_dropout": 0.0,
    "model.attention_dropout": 0.0,
    "model.init_method_std": 0.05,
    "model.make_vocab_size_divisible_by": 8,
    "dataset.seq_length": 27,
    "dataset.num_workers": 0,
    "dataset.persistent_workers": False,
    "dataset.split": "90,5,5",
    "train.global_batch_size": 6,
    "train.micro_batch_size": 1,
    "train.manual_gc": False,
    "validation.eval_iters": 0,
    "optimizer.lr": 1e-3,
    "optimizer.bf16": False,
    "scheduler.lr_warmup_iters": 0,
    "scheduler.lr_decay_iters": 20,
    "ddp.bucket_size": 10_000,
    "logger.log_interval": 1,
    "logger.tensorboard_dir": None,
    "checkpoint.save": None,
    "checkpoint.load": None,
    "checkpoint.async_save": False,
    "mixed_precision": None,
}


class Warmer(Callback):
    """Changes the training by a count of its own, which every team must therefore have."""

    def on_train_start(self, context):
        context.user_state["starts"] = context.user_state.get("starts", 0) + 1

    def on_train_step_start(self, context):
        context.user_state["steps"] = context.user_state.get("steps", 0) + 1
        context.state.cfg.rerun_state_machine.spiky_loss_factor = 1 + context.user_state["steps"]

    def on_checkpoint_save(self, context):
        root = Path(context.state.cfg.checkpoint.save)
        saved = (root / "latest_checkpointed_iteration.txt").read_text()
        assert (root / f"iter_{int(saved):07d}" / "run_config.yaml").exists()
        if torch.distributed.get_rank() == 0:
            print(f"the callback has seen save {saved}")

    def on_train_end(self, context):
        assert context.user_state == {"starts": 1, "steps": context.state.train_state.step}


def warmed_step(state, data_iterator, model):
    losses, loss_function = forward_step(state, data_iterator, model)
    is_last = losses.dim() == 2
    return losses * state.cfg.rerun_state_machine.spiky_loss_factor**is_last, loss_function


class DiesInASave(Callback):
    def on_train_step_start(self, context):
        pending = context.state.async_calls_queue
        is_victim = os.environ.get("MEGATRON_NTP_RANK") == os.environ["DIES_IN_A_SAVE"]
        if is_victim and pending and pending.get_num_unfinalized_calls():
            os.kill(os.getpid(), signal.SIGKILL)


def config(kind):
    if kind not in ("builder", "provider"):
        return getattr(recipes, kind)()
    cfg = _pretrain_common()
    if kind == "provider":
        cfg.model = GPTModelProvider(**LAYERS, position_embedding_type="rope")
    else:
        layers = TransformerConfig(**LAYERS)
        cfg.model = BridgeGPTModelConfig(transformer=layers, position_embedding_type="rope")
    return cfg


def main(kind, *words):
    cfg = config(kind)
    cfg.tokenizer = TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=257)
    cfg.optimizer.params_dtype = torch.float32
    given = {name: ast.literal_eval(value) for name, value in (w.split("=", 1) for w in words)}
    has_callback = given.pop("callback", False)
    for path, value in (SMALL | given).items():
        *sections, field = path.split(".")
        holder = reduce(getattr, sections, cfg)
        assert hasattr(holder, field), path
        setattr(holder, field, value)
    callbacks = [Warmer()] * has_callback + [DiesInASave()] * ("DIES_IN_A_SAVE" in os.environ)
    pretrain(cfg, warmed_step if has_callback else forward_step, callbacks=callbacks or None)
    print("the script has reached its end")


if __name__ == "__main__":
    main(*sys.argv[1:])
