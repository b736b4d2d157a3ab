"""A user's training script with small additions, chosen by $ADDITIONS. It knows nothing of NTP."""

import json
import os
from collections import deque
from functools import partial
from pathlib import Path

import megatron.core.optimizer as optimizers
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.moe.moe_logging import MoEMetricsTracker, get_moe_metrics_tracker
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import pretrain, training
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_train_state

from megatron_ntp.trainers.megatron_lm import pretrain_gpt

ADDITIONS = os.environ["ADDITIONS"].split(",")
NOTES = Path(os.environ["NOTES"])
SCHEDULE = {}
CALLBACKS = []


def note(kind, **fields):
    with open(NOTES, "a") as file:
        print(json.dumps({"kind": kind, "pid": os.getpid(), **fields}), file=file)


def addition(name):
    """Of a callback's class, or of a function that changes Megatron."""

    def use(thing):
        if name in ADDITIONS:
            made = thing()
            CALLBACKS.extend([made] if isinstance(made, Callback) else [])

    return use


def named(context, part):
    return [p for chunk in context.model for n, p in chunk.named_parameters() if part in n]


@addition("mask by callback")
class MaskByStep(Callback):
    def on_train_step_start(self, context):
        SCHEDULE["positions"] = 3 * (context.train_state.iteration + 1)


@addition("counters")
class Counters(Callback):
    """Neither asks Megatron how far the job is."""

    def __init__(self):
        self.begun = 0

    def on_train_start(self, context):
        context.user_state["ended"] = 0

    def on_train_step_start(self, context):
        self.begun += 1
        SCHEDULE["positions"] = 2 * self.begun + context.user_state["ended"]

    def on_train_step_end(self, context):
        context.user_state["ended"] += 1


@addition("average")
class Average(Callback):
    def on_train_start(self, context):
        note("train start")
        context.user_state["mean"] = named(context, "final_layernorm.weight")[0].detach().clone()

    def on_train_step_end(self, context):
        mean = context.user_state["mean"]
        mean.lerp_(named(context, "final_layernorm.weight")[0].detach(), 0.5)
        figures = {
            "step": context.train_state.iteration + 1,
            "mean": float((mean - 1).norm()),
            "loss": float(context.loss_dict["lm loss"]),
            "norm": float(context.grad_norm),
            "rate": context.optimizer.param_groups[0]["lr"],
        }
        note("any rank", **figures)
        if dist.get_rank() == 0:
            note("first rank", **figures)
        if (
            parallel_state.get_data_parallel_rank()
            == 0
            == parallel_state.get_tensor_model_parallel_rank()
        ):
            note("first replica", **figures)


@addition("balance off once")
class BalanceOff(Callback):
    def on_train_step_end(self, context):
        if context.train_state.iteration == 0:
            get_model_config(context.model[0]).moe_aux_loss_coeff = 0.1


@addition("freeze")
class Freeze(Callback):
    def on_train_start(self, context):
        for param in named(context, "word_embeddings"):
            param.requires_grad_(False)


@addition("frozen when built")
def freeze_when_built():
    build = GPTModel.__init__

    def build_frozen(self, *args, **kwargs):
        build(self, *args, **kwargs)
        for name, param in self.named_parameters():
            param.requires_grad_(not ("embeddings" in name or "linear_fc1" in name))

    GPTModel.__init__ = build_frozen


@addition("hook")
class HalveHiddenStates(Callback):
    """Until step 7. It also keeps the model, and sets an attribute in it."""

    def on_train_start(self, context):
        self.model = unwrap_model(context.model[0])
        self.handle = self.model.decoder.register_forward_hook(self.scale)
        self.model.decoder.factor = 0.5

    def scale(self, module, inputs, output):
        return output * self.model.decoder.factor

    def on_train_step_start(self, context):
        if context.train_state.iteration == 1:
            self.model.decoder.factor = 0.25
        if context.train_state.iteration >= 6:
            self.handle.remove()


@addition("history")
def skip_rising_norms():
    class Wary(optimizers.Adam):
        """It skips a step whose norm is above the mean of the last two, and halves every third."""

        def step(self, closure=None):
            group = self.param_groups[0]
            square = sum(
                p.grad.square().sum()
                for g in self.param_groups
                for p in g["params"]
                if p.ndim > 1 and p.tensor_model_parallel
            )
            dist.all_reduce(square, group=parallel_state.get_tensor_model_parallel_group())
            recent = group.get("recent", [])
            group["recent"], group["total"] = (
                [*recent, float(square)][-2:],
                group.get("total", 0) + square,
            )
            self.calls = getattr(self, "calls", deque(maxlen=50))
            self.calls.append(len(self.calls))
            if len(recent) == 2 and square > sum(recent) / 2:
                return note("skipped", step=len(self.calls))
            for each in self.param_groups:
                each["lr"] *= 0.5 if len(self.calls) % 3 == 0 else float(square / group["total"])
            return super().step()

    optimizers.Adam = Wary


@addition("router entropy")
def log_router_entropy():
    apply_z_loss, report = TopKRouter.apply_z_loss, MoEMetricsTracker.report

    def record_first(self, logits, *args, **kwargs):
        if get_train_state().iteration >= 3:
            entropy = torch.special.entr(logits.detach().softmax(-1)).sum(-1).mean()
            group, layers = self.tp_dp_cp_group, self.config.num_layers
            get_moe_metrics_tracker().record(
                "entropy_loss", entropy, self.layer_number, layers, avg_group=group
            )
        return apply_z_loss(self, logits, *args, **kwargs)

    def report_it_too(self, *args, track_names, **kwargs):
        return report(self, *args, track_names=[*track_names, "entropy_loss"], **kwargs)

    TopKRouter.apply_z_loss, MoEMetricsTracker.report = record_first, report_it_too


@addition("broadcast in a callback")
class Broadcast(Callback):
    def on_train_step_start(self, context):
        dist.barrier()
        dist.broadcast(torch.zeros(1, device="cuda"), 0)


@addition("sum at the start")
class CountParameters(Callback):
    def on_train_start(self, context):
        group = parallel_state.get_tensor_model_parallel_group()
        dist.all_reduce(torch.ones(1, device="cuda"), group=group)


@addition("barriers")
class Barriers(Callback):
    def on_train_start(self, context):
        dist.barrier()

    def on_train_step_end(self, context):
        dist.barrier()


@addition("wrapped forward")
class WrapForward(Callback):
    def on_train_start(self, context):
        decoder = unwrap_model(context.model[0]).decoder
        decoder.forward = partial(decoder.forward)


@addition("own step")
def replace_train_step():
    def train_step(forward_step, data, model, optimizer, *args, **kwargs):
        output, loss_function = forward_step(data, model[0])
        loss_function(output)[0].backward()
        optimizer.step()

    training.train_step = train_step


def cross_entropy(logits, labels):
    if "gathered logits" in ADDITIONS:
        assert logits.size(-1) % 4 == 0  # as at the full TP degree
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        return losses + 0.1 * logits.square().mean(-1)
    by_position = logits.transpose(0, 1).contiguous().float()
    return tensor_parallel.vocab_parallel_cross_entropy(by_position, labels.T.contiguous()).T


def loss_function(mask, labels, output):
    losses = output if labels is None else cross_entropy(output, labels)
    total, tokens, report = pretrain_gpt.loss_func(mask, losses)
    if "sum over replicas" in ADDITIONS:
        dist.all_reduce(report["lm loss"], group=parallel_state.get_data_parallel_group())
    if "more figures" in ADDITIONS:
        report["hard_loss"] = torch.stack(
            [(losses * (losses > 5)).sum(), (losses > 5).sum()]
        ).detach()
        report["constant_loss"] = torch.full([1], 7.0, device=losses.device)
    return total, tokens, report


def forward_step(data, model):
    batch, state = pretrain_gpt._next_batch(data, model.training), get_train_state()
    if "growing sequences" in ADDITIONS:
        length = 8 + 4 * state.iteration
        batch = {name: rows[:, :length].contiguous() for name, rows in batch.items()}
    mask, positions = batch["loss_mask"], batch["position_ids"]
    if "mask by samples" in ADDITIONS:
        mask = mask * (positions < 3 + state.consumed_train_samples // 2)
    if {"mask by callback", "counters"} & {*ADDITIONS}:
        mask = mask * (positions < SCHEDULE["positions"])
    if "prompts" in ADDITIONS or ("late prompts" in ADDITIONS and state.iteration >= 4):
        mask = mask * (positions >= batch["tokens"][:, :1] % 25)
    if "balance off" in ADDITIONS and state.iteration >= 4:
        get_model_config(model).moe_aux_loss_coeff = 0.0
    inputs = batch["tokens"], positions, None
    if {"logits", "gathered logits"} & {*ADDITIONS}:
        logits = model(*inputs, runtime_gather_output="gathered logits" in ADDITIONS)
        return logits, partial(loss_function, mask, batch["labels"])
    return model(*inputs, labels=batch["labels"], loss_mask=mask), partial(
        loss_function, mask, None
    )


if "own loop" in ADDITIONS:
    dist.init_process_group("gloo")
    note("trained")
if "plain loop" in ADDITIONS:
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    note("trained")
args = parse_and_validate_args()
config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
config.validate()
pretrain(
    config,
    pretrain_gpt.build_datasets,
    ModelType.encoder_or_decoder,
    forward_step,
    callbacks=CALLBACKS,
)
