"""A user's training script with instruments and planted faults, chosen by the JSON in $PROBE."""

import gc
import json
import os
import signal
import sys
import threading
import time
import zlib
from functools import partial
from pathlib import Path

import psutil
import torch
from megatron.core import parallel_state
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.transformer.moe import fused_a2a
from megatron.core.utils import unwrap_model
from megatron.training.global_vars import get_run_config, get_train_state
from torch.utils.weak import WeakIdKeyDictionary

from megatron_ntp.compat import patches
from megatron_ntp.engine.degraded_build import DegradedBuild
from megatron_ntp.engine.trial import Trials
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.trainers.megatron_lm import pretrain_gpt

PROBE = json.loads(os.environ["PROBE"])
DIRECTORY = Path(PROBE["directory"])
RANK = int(os.environ["MEGATRON_NTP_RANK"])
NUMBERS = WeakIdKeyDictionary()
COMPILED = set()
BUILDERS = patches._handlers["LanguageModule.__new__"]
TE_BASE = "transformer_engine.pytorch.module.base"


def record(kind, **fields):
    with open(DIRECTORY / f"probe-{os.getpid()}.jsonl", "a") as file:
        print(json.dumps({"kind": kind, "rank": RANK, "time": time.time(), **fields}), file=file)


def is_degraded():
    return any(isinstance(getattr(each, "__self__", 0), DegradedBuild) for each in BUILDERS)


def misbehave(step):
    """`{"do": ..., "ranks": [...] or "degraded", "step": ..., "once": bool}`, in order."""
    for number, fault in enumerate(PROBE.get("faults", [])):
        is_victim = is_degraded() if fault["ranks"] == "degraded" else RANK in fault["ranks"]
        done = DIRECTORY / f"fault{number}-{RANK}"
        if is_victim and step == fault["step"] and not (fault.get("once") and done.exists()):
            done.touch()
            time.sleep(fault.get("after", 0))
            if fault["do"] == "nan":
                return "nan"
            if fault["do"] == "wait for peer":  # which takes no part in this group's collective
                group = parallel_state.get_tensor_and_context_parallel_group()
                torch.distributed.all_reduce(torch.zeros(1, device="cuda"), group=group)
            if fault["do"] == "sleep":
                time.sleep(3600)
            if fault["do"] == "illegal address":
                gpu = torch.device("cuda", torch.cuda.current_device())
                nowhere = torch._C._construct_storage_from_data_pointer(2**12, gpu, 2**10)
                torch.empty(0, device=gpu).set_(nowhere).fill_(1)
                torch.cuda.synchronize()
            if fault["do"] == "pause":
                return None
            raise {
                "bug": ZeroDivisionError("a bug in the model"),
                "memory": torch.OutOfMemoryError("CUDA out of memory"),
                "device": RuntimeError("CUDA error: unspecified launch failure"),
            }[fault["do"]]


def record_resources():
    process = psutil.Process()
    kinds = [type(thing) for thing in gc.get_objects()]
    record(
        "resources",
        pid=process.pid,
        models=sum(issubclass(kind, GPTModel) for kind in kinds),
        optimizers=sum(issubclass(kind, MegatronOptimizer) for kind in kinds),
        descriptors=process.num_fds(),
        threads=process.num_threads(),
        gpu_bytes=torch.cuda.memory_allocated(),
        python_threads=threading.active_count(),
    )


def record_identities(model):
    """Each object gets a number of its own, which a new one at the same address would not have."""
    things = {
        "modules": list(model.modules()),
        "parameters": list(model.parameters()),
        "tp": [parallel_state.get_tensor_model_parallel_group()],
        "pp": [parallel_state.get_pipeline_model_parallel_group()],
        "cp": [parallel_state.get_context_parallel_group()],
        "ep": [parallel_state.get_expert_model_parallel_group()],
    }
    numbers = {
        name: sum(NUMBERS.setdefault(each, time.time_ns()) for each in some)
        for name, some in things.items()
    }
    record("identities", world=torch.distributed.get_world_size(), **numbers)


def record_speed_features(model, planned):
    dispatchers = [getattr(each, "token_dispatcher", None) for each in model.modules()]
    buffer = fused_a2a._buffer or fused_a2a._hybrid_ep_buffer
    layers = [each for each in model.modules() if hasattr(each, "fp8_meta")]
    record(
        "features",
        degraded=is_degraded(),
        overlapped=any(getattr(each, "ub_overlap_ag_fprop", False) for each in layers),
        buffers=NUMBERS.setdefault(ub, time.time_ns()) if (ub := first_userbuffer()) else None,
        fp8_weights=any(hasattr(param, "_quantizer") for param in model.parameters()),
        defers=model.config.defer_embedding_wgrad_compute,
        overlaps_reduction=get_run_config().ddp.overlap_grad_reduce,
        overlaps_gather=get_run_config().ddp.overlap_param_gather,
        planned=planned,
        delays=any(each.wgrad_store.delay_wgrad_compute() for each in layers if each.wgrad_store),
        dispatcher=next((type(each).__name__ for each in dispatchers if each), None),
        expert_buffers=NUMBERS.setdefault(buffer, time.time_ns()) if buffer else None,
    )


def count_work(model):
    """In forward passes of steps: each layer's share of its weights, and the experts' rows."""

    def note(kind, amount):
        if not Trials.is_running and model.training:
            step = get_train_state().iteration + 1
            record(kind, step=step, amount=amount, degraded=is_degraded())

    degree = parallel_state.get_tensor_model_parallel_world_size()
    for layer in model.decoder.layers:
        (getattr(layer, "mixer", None) or layer.self_attention).register_forward_hook(
            lambda _, inputs, output: note("work", inputs[0].size(1) / degree)
        )
        if experts := getattr(getattr(layer, "mlp", None), "experts", None):
            experts.register_forward_hook(lambda _, inputs, output: note("rows", len(inputs[0])))


def route_evenly():
    """Each expert in turn, whatever the token."""
    from megatron.core.transformer.moe.router import TopKRouter

    gating = TopKRouter.gating

    def even(self, tokens):
        logits = gating(self, tokens)
        turns = torch.arange(logits[..., 0].numel()).view(logits.shape[:-1]) % logits.size(-1)
        return logits + 10 * torch.nn.functional.one_hot(turns, logits.size(-1))

    TopKRouter.gating = even


def plan_for_small_gpus(recomputed):
    """With room for a degraded rank at TP1 only if it recomputes so many layers."""
    import msgspec

    from megatron_ntp.estimate.cost import running, shapes

    describe = running.describe

    def with_less_memory(*args):
        job, hardware = msgspec.json.decode(
            describe(*args), type=tuple[running.Job, running.Hardware]
        )
        team = job.degraded_at(1)
        team = team._replace(build=team.build._replace(recomputed=recomputed))
        gib = (running.CostModel(job, hardware).gpu_bytes(team) + 1) / shapes._USABLE_MEMORY / 2**30
        return msgspec.json.encode(
            [job, msgspec.structs.replace(hardware, memory_gib=gib)]
        ).decode()

    running.describe = with_less_memory


def record_graphs(layer, step):
    # Or a pipeline frees the output of Megatron's own graph, and stock's second replay is garbage.
    layer.config.deallocate_pipeline_outputs &= layer.config.cuda_graph_impl != "local"
    managers = [each for each in layer.modules() if hasattr(each, "cudagraph_runners")]
    runners = [each.cudagraph_created for manager in managers for each in manager.cudagraph_runners]
    record("graphs", step=step, count=sum(runners) + len(getattr(layer, "te_cuda_graphs", ())))


def first_userbuffer():
    return next(iter((sys.modules[TE_BASE]._ub_communicators or {}).values()), None)


def record_dropout(model):
    def hook(name):
        def record_mask(module, inputs, output):
            dropped = (output == 0) & (inputs[0] != 0)
            mask = zlib.crc32(dropped.flatten()[:2048].numpy(force=True).tobytes())
            rate = float(dropped.sum() / (inputs[0] != 0).sum())
            step = get_train_state().iteration + 1
            record("dropout", site=name, mask=mask, rate=rate, step=step, degraded=is_degraded())

        return record_mask

    model.embedding.embedding_dropout.register_forward_hook(hook("embedding"))
    attention = model.decoder.layers[0].self_attention.core_attention
    attention.attention_dropout.register_forward_hook(hook("attention"))


def measured_forward(data_iterator, model):
    """Bytes that autograd keeps for backward, without the parameters."""
    parameters = {param.untyped_storage().data_ptr() for param in model.parameters()}
    kept = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameters:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = pretrain_gpt.forward_step(data_iterator, model)
    record("activations", bytes=sum(kept.values()), degraded=is_degraded())
    return result


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def compile_new_shape(seconds):
    """As kernels are: once in a process for each TP degree, and not to be interrupted."""
    degree = parallel_state.get_tensor_model_parallel_world_size()
    if degree not in COMPILED and get_train_state().iteration > 0:
        record("compiling", degree=degree)
        time.sleep(seconds)
    COMPILED.add(degree)


def record_state():
    """Every plain value in the variables of Megatron's loop, and in the objects that it keeps."""
    frame = sys._getframe()
    while not (frame.f_code.co_name == "train" and "total_loss_dict" in frame.f_locals):
        frame = frame.f_back
    state, seen = {}, set()

    def walk(name, value, depth):
        if isinstance(value, bool | int | float | str | None):
            state[name] = value
        elif depth and id(value) not in seen and not isinstance(value, torch.nn.Module):
            seen.add(id(value))
            if isinstance(value, list | tuple):
                value = dict(enumerate(value))
            elif type(value).__module__.startswith(("megatron.", "torch.optim", "argparse")):
                value = getattr(value, "__dict__", {})
            for key, item in value.items() if isinstance(value, dict) else ():
                if isinstance(key, int | str):
                    walk(f"{name}.{key}", item, depth - 1)

    for name, value in dict(frame.f_locals).items():
        walk(name, value, 6)
    walk("groups", frame.f_locals["optimizer"].param_groups, 3)
    record("state", state=state)


def go_wrong(model, output, place, factor):
    if place == "loss":
        return output * factor
    if place == "activations":
        output.register_hook(lambda gradient: gradient * factor)
    elif not getattr(unwrap_model(model), "is_wrong", False):
        unwrap_model(model).is_wrong = True
        for param in model.parameters():
            param.register_hook(lambda gradient: gradient * factor)
    return output


def plant_spike(sample, factor):
    """One sample of the data weighs far more than the others, on whichever rank it lands."""
    read, loss_func = GPTDataset.__getitem__, pretrain_gpt.loss_func

    def marked(self, index):
        item = read(self, index)
        return item | {"loss_mask": item["loss_mask"] * 2} if index == sample else item

    def spiky(mask, losses):
        return loss_func(mask.clamp(max=1), losses * torch.where(mask > 1, factor, 1.0))

    GPTDataset.__getitem__, pretrain_gpt.loss_func = marked, spiky


def slow_down_reads(first, stop, seconds, rank=RANK):
    """Of these samples, each time."""
    read = GPTDataset.__getitem__

    def slow(self, index):
        time.sleep(seconds if rank == RANK and index in range(first, stop) else 0)
        return read(self, index)

    GPTDataset.__getitem__ = slow


def linger_after_update(step):
    """Once, after the step's last collective."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    advance = OptimizerParamScheduler.step

    def lingering(self, increment):
        advance(self, increment)
        if increment and get_train_state().iteration + 1 == step and PROBE["lingers"][0] == RANK:
            (DIRECTORY / "lingering").touch()
            while not (DIRECTORY / "go on").exists():
                time.sleep(0.01)

    OptimizerParamScheduler.step = lingering


def slow_down_saves(seconds):
    def on_open(event, details):
        if event == "open" and str(details[0]).endswith(".distcp") and "r" not in str(details[1]):
            (DIRECTORY / f"saving-{RANK}").touch()
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                time.sleep(0.01)

    sys.addaudithook(on_open)


def plain_forward_step(data_iterator, model, **planning):
    output, loss_func = pretrain_gpt.forward_step(data_iterator, model, **planning)
    if PROBE.get("masks"):  # by the tokens themselves, as the goldfish loss does
        loss_func = partial(loss_func.func, loss_func.args[0] * (output.detach() < 5.6))
    return output, loss_func


def forward_step(data_iterator, model, **planning):
    step = get_train_state().iteration + 1
    if (duration := DIRECTORY / "exit-after-seconds").exists():  # the flag takes whole minutes
        get_run_config().train.exit_duration_in_mins = float(duration.read_text()) / 60
    if "compile_seconds" in PROBE:
        compile_new_shape(PROBE["compile_seconds"])
    world = NUMBERS.setdefault(torch.distributed.group.WORLD, time.time_ns())
    if PROBE.get("hook") and getattr(model, "hooked_in", None) != world:
        model.hooked_in = world  # it would halve the output twice, if it were added twice
        unwrap_model(model).decoder.register_forward_hook(lambda _, inputs, output: output / 2)
    if PROBE.get("leftovers") and getattr(model, "first_ran_in", None) != world:
        model.first_ran_in = world  # a rehearsal or a check makes some of its own
        record("leftovers", dummy_gradients=len(sys.modules[TE_BASE]._dummy_wgrads))
    if Trials.is_running:
        return plain_forward_step(data_iterator, model, **planning)
    if getattr(model, "probed_in", None) != world:
        model.probed_in = world
        if PROBE.get("identities"):
            record_identities(unwrap_model(model))
        if PROBE.get("features"):
            record_speed_features(unwrap_model(model), bool(planning))
        if PROBE.get("work") and not getattr(unwrap_model(model), "counts_work", False):
            unwrap_model(model).counts_work = True
            count_work(unwrap_model(model))
        if PROBE.get("resources"):
            record_resources()
        if PROBE.get("experts") and (loads := getattr(unwrap_model(model), "expert_loads", None)):
            for layer in unwrap_model(model).decoder.layers:
                number, hand = layer.layer_number, layer.mlp.local_expert_indices
                record("experts", layer=number, hand=hand, loads=loads[number])
        if PROBE.get("attention"):
            attention = unwrap_model(model).decoder.layers[0].self_attention
            heads = attention.num_attention_heads_per_partition
            record("attention", heads=heads, fused=attention.config.apply_rope_fusion)
        if PROBE.get("dropout"):
            record_dropout(unwrap_model(model))
    if PROBE.get("samples") and model.training:
        hook = unwrap_model(model).register_forward_pre_hook(
            lambda _, inputs: record(
                "samples",
                step=step,
                tp_rank=parallel_state.get_tensor_model_parallel_rank(),
                tokens=[zlib.crc32(row.numpy(force=True).tobytes()) for row in inputs[0]],
            )
        )
    if PROBE.get("graphs") and unwrap_model(model).pre_process:
        record_graphs(unwrap_model(model).decoder.layers[0], step)
    if "strikes" in PROBE:
        (DIRECTORY / f"reached-{step}").touch()
    if PROBE.get("state_in") == step and RANK == 0 and model.training:
        record_state()
    if PROBE.get("steps"):
        record("step", step=step)
    time.sleep(PROBE.get("delay", {}).get(str(RANK), PROBE.get("pace", 0)))
    if (slow := PROBE.get("slow")) and slow["rank"] == RANK and step >= slow["from"]:
        (burn if slow.get("burns") else time.sleep)(slow["seconds"])
    burn(PROBE.get("burn", {}).get(str(RANK), 0))
    if PROBE.get("dies_before_mlp") == [RANK, step]:
        mlp = unwrap_model(model).decoder.layers[0].mlp
        mlp.register_forward_pre_hook(lambda *_: time.sleep(0.5) or strike("mlp", "kill"))
    outcome = misbehave(step)
    forward = measured_forward if PROBE.get("activations") else plain_forward_step
    output, loss_func = forward(data_iterator, model, **planning)
    if PROBE.get("samples") and model.training:
        hook.remove()
    if (wrong := PROBE.get("wrong")) and wrong["rank"] == RANK and step >= wrong["from"]:
        output = go_wrong(model, output, wrong["in"], wrong["factor"])
    if outcome == "nan":
        output.register_hook(lambda gradient: gradient * float("nan"))
    return output, loss_func


def sabotage_gradient(name, times):
    """Make the reshard group carry one gradient `times` times instead of once."""
    tp_ranks = StageShards.gradient_tp_ranks

    def wrong_tp_ranks(self, param, rank, degree):
        right = list(tp_ranks(self, param, rank, degree))
        return right * times if param.name.endswith(name) else right

    def wrong_routes(self, param, spans, tp_ranks, only=None):
        for tp_rank in tp_ranks:
            yield from routes(self, param, spans, [tp_rank], only)

    routes = StageShards.routes
    StageShards.gradient_tp_ranks, StageShards.routes = wrong_tp_ranks, wrong_routes


def plant_flaw(output=None, gradient=None, factor=1, rows_missing=0, raises=None, **when):
    """In a degraded team's model alone."""
    from megatron_ntp.layout import split
    from megatron_ntp.model.language_model import UnevenGPTModel

    build, vocab_span = UnevenGPTModel.__init__, split.vocab_span

    def scaled(tensor):
        return tensor * (
            float(factor) if get_train_state().iteration + 1 >= when.get("from", 0) else 1
        )

    def build_flawed(self, *args, **kwargs):
        build(self, *args, **kwargs)
        if raises:
            raise ZeroDivisionError(raises)
        if output:
            self.get_submodule(output).register_forward_hook(
                lambda *call: (scaled(call[2][0]), call[2][1])
            )
        if gradient and self.pre_process:
            self.get_parameter(gradient).register_hook(scaled)

    UnevenGPTModel.__init__ = build_flawed
    split.vocab_span = lambda vocab, *place: vocab_span(vocab - rows_missing, *place)


def fail_restores(rank=RANK, times=1000):
    from megatron_ntp.snapshots.restore import SnapshotReader

    restore, failures = SnapshotReader.restore, []

    def fail_or_restore(*args):
        if rank == RANK and len(failures) < times:
            failures.append(None)
            raise KeyError("a bug in the restore")
        return restore(*args)

    SnapshotReader.restore = fail_or_restore


def slow_down_datasets(seconds):
    build = GPTDataset.__init__

    def slow_build(self, *args, **kwargs):
        record("dataset")
        if not slow_build.has_run:
            slow_build.has_run = True
            # Like Megatron's index builder, this holds the GIL throughout.
            started = time.thread_time()
            sum(range(10**6))
            sum(range(int(10**6 * seconds / (time.thread_time() - started))))
        build(self, *args, **kwargs)

    slow_build.has_run = False
    GPTDataset.__init__ = slow_build


def slow_down_the_mirror():
    """A second copy is sent only when the next snapshot has been kept waiting for it."""
    from megatron_ntp.engine.generation import Generation
    from megatron_ntp.snapshots.store import MirrorClient

    write, wait, is_awaited = MirrorClient.write, Generation.wait_for_commit, threading.Event()

    def slow_write(self, *args, **kwargs):
        started = time.monotonic()
        while not is_awaited.wait(0.01) and self._connection.fileno() >= 0:
            pass
        is_awaited.clear()
        time.sleep(0.15 + min(time.monotonic() - started, 1))
        write(self, *args, **kwargs)

    MirrorClient.write = slow_write
    Generation.wait_for_commit = lambda *args: is_awaited.set() or wait(*args)


def add_optimizer_state(kind):
    import megatron.core.optimizer as optimizers

    class WithThirdMoment(optimizers.Adam):
        """Its state is made in the first step, does not start at zero, and is replaced in each."""

        @torch.no_grad()
        def step(self, closure=None):
            super().step()
            for param, state in self.state.items():
                count = state["count"] = state.get("count", 0) + 1
                slow = state.get("slow", torch.full_like(param, 0.01))
                state["slow"] = 0.9 * slow + 0.1 * param.grad
                param -= 0.01 * count * state["slow"]
                if kind == "with norms":
                    state["norm"] = param.norm()
                if kind == "factored":
                    state["rows"] = torch.zeros(len(param), 2)

    optimizers.Adam = WithThirdMoment


def add_learned_activation():
    from megatron.core.transformer.mlp import MLP

    build = MLP.__init__

    def build_with_parameter(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.activation_func = torch.nn.PReLU()

    MLP.__init__ = build_with_parameter


def build_with_barrier():
    build = GPTModel.__init__

    def build_together(self, *args, **kwargs):
        torch.distributed.barrier()
        build(self, *args, **kwargs)

    GPTModel.__init__ = build_together


def strike(name, kind):
    """Once for the job, whichever process has this rank."""
    if not (done := DIRECTORY / f"struck-{name}").exists():
        done.touch()
        if kind == "error":
            raise torch.AcceleratorError("CUDA error: unspecified launch failure")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "hang": signal.SIGSTOP}[kind])


def strike_in_rendezvous(kind, step, number):
    """In the making of this rank's `number`th communicator with peers since `step` began."""
    from stand_in.communicator import Communicator

    bootstrap, made = Communicator.bootstrap, []

    def bootstrap_or_fail(*args):
        if (DIRECTORY / f"reached-{step}").exists():
            made.append(None)
            if len(made) == number:
                time.sleep(0.2)  # so that its peers are inside
                strike(f"rendezvous-{step}", kind)
        return bootstrap(*args)

    Communicator.bootstrap = bootstrap_or_fail


def strike_in_save(kind, step):
    """When this rank has begun to write its part of the checkpoint."""
    save = torch.save

    def begin(path):
        if f"iter_{step:07d}" in str(path) and "/passing/" not in str(path):
            time.sleep(0.5)  # so that its peers have written theirs, and wait for this rank
            strike(f"save-{step}", kind)

    def on_open(event, details):
        if event == "open" and str(details[0]).endswith(".distcp"):
            begin(details[0])

    sys.addaudithook(on_open)
    torch.save = lambda value, file, *args, **kwargs: (
        begin(file) or save(value, file, *args, **kwargs)
    )


for place, rank, *details in PROBE.get("strikes", []):
    if rank == RANK:
        {"rendezvous": strike_in_rendezvous, "save": strike_in_save}[place](*details)
if "flaw" in PROBE:
    plant_flaw(**PROBE["flaw"])
if "restore_fails" in PROBE:
    fail_restores(**PROBE["restore_fails"])
if "slow_to_restart" in PROBE:
    time.sleep(PROBE["slow_to_restart"] * (DIRECTORY / f"started-{RANK}").exists())
    (DIRECTORY / f"started-{RANK}").touch()
if PROBE.get("clean_up_fails") == RANK:
    from megatron_ntp.compat.mcore import ddp

    ddp.dismantle = lambda chunks: 1 / 0
if "check_interval" in PROBE:
    from megatron_ntp.engine import role

    role.steps_between_checks = lambda *args: PROBE["check_interval"]
if "spike" in PROBE:
    plant_spike(*PROBE["spike"])
if "lingers" in PROBE:
    linger_after_update(PROBE["lingers"][1])
if "slow_reads" in PROBE:
    slow_down_reads(*PROBE["slow_reads"])
if "save_seconds" in PROBE:
    slow_down_saves(PROBE["save_seconds"])
if "wrong_gradient" in PROBE:
    sabotage_gradient(*PROBE["wrong_gradient"])
if "dataset_seconds" in PROBE:
    slow_down_datasets(PROBE["dataset_seconds"])
if PROBE.get("slow_mirror"):
    slow_down_the_mirror()
if PROBE.get("barrier_in_builder"):
    build_with_barrier()
if PROBE.get("third_moment"):
    add_optimizer_state(PROBE["third_moment"])
if PROBE.get("learned_activation"):
    add_learned_activation()
if PROBE.get("skip") == "gather":
    from megatron.core.distributed import DistributedDataParallel

    DistributedDataParallel.start_param_sync = lambda *args, **kwargs: None
if PROBE.get("skip") == "pull":
    from megatron_ntp.reshard.exchange import Exchange

    unpack = Exchange.unpack

    def unpack_all_but_one(self, operation):
        unpack(self, operation)
        if operation is torch._foreach_copy_:
            self._views[0][0][0, 0] = 0.125

    Exchange.unpack = unpack_all_but_one
if "room_if_recomputing" in PROBE:
    plan_for_small_gpus(PROBE["room_if_recomputing"])
if PROBE.get("unplanned"):  # as if the cost model could not take the job
    from megatron_ntp.estimate.cost import running

    running.describe = lambda *args: None
if PROBE.get("even_routing"):
    route_evenly()
if "staging_bytes" in PROBE:
    from megatron_ntp.layout import staging

    staging.HEALTHY_STAGING_BYTES = PROBE["staging_bytes"]
if "round_elements" in PROBE:
    from megatron_ntp.reshard import group as reshard

    reshard.ROUND_ELEMENTS = PROBE["round_elements"]
if PROBE.get("fails_to_connect") == RANK and (DIRECTORY / "no-communicators").exists():

    def refuse(*args, **kwargs):
        raise torch.distributed.DistBackendError("NCCL error: unhandled system error")

    torch.distributed.init_process_group = refuse
if __name__ == "__main__":  # and not in the worker that an asynchronous save spawns
    pretrain_gpt.main(forward_step)
    if PROBE.get("dies_at_the_end") == RANK:
        os.kill(os.getpid(), signal.SIGRTMIN + 1)
    record("script_ended")
