"""Published recipes, scaled down but with all their features, lose a rank and stay on course."""

import re
import shlex

import pytest

from harness import Spec, blamed, column, other_release, probed, slow
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.megatron_lm.parsed_flags import without_unknown
from test_check import RECIPES, recipe
from test_transformer_engine import assert_near

pytestmark = pytest.mark.skipif(not RECIPES.exists(), reason="needs ../shared/data")

_OF_THE_SITE = re.compile(
    "--(data-.*|tokenizer-.*|vocab-.*|merge-file|mock-data|split|save|load|wandb-.*|"
    "tensorboard-dir|train-.*|lr-.*(iters|samples|fraction)|.*-model-parallel-size)"
)
SMALL = (
    "--num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 8 "
    "--kv-channels 16 --seq-length 32 --max-position-embeddings 32 --global-batch-size 12 "
    "--make-vocab-size-divisible-by 8 --init-method-std 0.05 --lr 1e-3 --min-lr 1e-4 "
    "--log-interval 1 --eval-iters 1 --eval-interval 5 --num-workers 1 --hidden-dropout 0 "
    "--attention-dropout 0 --exit-interval 5"
)
WSD = "--lr-wsd-decay-iters 2"
GROWING = "--step-batch-size-schedule '0:6 768:12'"  # with --save, Megatron ends there
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 64 --expert-model-parallel-size 2"
SCALED = {
    "llmjp-v4-32b": Spec(2, 3, 5, WSD),
    "mlm-gpt3-175b": Spec(2, 3, 5, f"{GROWING} --initial-loss-scale 256", pp=2),
    "mlm-gptoss": Spec(1, 3, 5, "--moe-ffn-hidden-size 64 --window-size 15,0", pp=2),
    "mlm-llama3-8b-fp8": Spec(1, 3, 5),
    "mlm-mixtral-8x7b": Spec(1, 6, 5, EXPERTS, pp=2),
    "mlm-release-gpt3-15b": Spec(2, 2, 5, f"{GROWING} --micro-batch-size 1"),
    "oellm-9b": Spec(2, 3, 5, f"{WSD} --global-batch-size 24"),
    # Its fork saves asynchronously without that worker, which this Megatron rejects.
    "swiss-apertus-70b": Spec(2, 2, 5, f"{WSD} --num-layers 8 --use-persistent-ckpt-worker", pp=2),
    "zoo-deepseek-v3-h100": Spec(
        2,
        2,
        5,
        f"{EXPERTS} --num-experts 8 --num-layers 3 --moe-layer-freq [0,1,1] --hidden-size 128 "
        "--pipeline-model-parallel-layout 'Et|t|t|mL' --moe-shared-expert-intermediate-size 64 "
        "--moe-router-topk 2 --moe-router-num-groups 2 --moe-router-group-topk 1 "
        "--q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 16 --qk-pos-emb-head-dim 16 "
        "--v-head-dim 16 --num-attention-heads 4 --global-batch-size 4 --eval-iters 0 "
        "--no-rope-fusion",  # Triton's interpreter would take most of a minute for each step
        pp=2,
    ),
}


def features_of(name):
    """Its flags that this Megatron has, but for its site's files and the length of its run."""
    words, _ = without_unknown(megatron_parser(), recipe(name)[1])
    flags = re.split(r" (?=--)", shlex.join(words))
    return " ".join(flag for flag in flags if not _OF_THE_SITE.fullmatch(flag.split()[0]))


@pytest.mark.parametrize("name", [name if "llama3" in name else slow(name) for name in SCALED])
def test_a_recipe_loses_a_rank_and_keeps_its_speed_features(jobs, name, tmp_path):
    flags, spec = features_of(name), SCALED[name]
    spec = Spec(spec.tp, spec.dp, 5, f"{flags} {SMALL} {spec.flags}", pp=spec.pp, on_gpu=True)
    options = {"env": other_release("nvrx-0.7")} if "--async-save" in flags else {}
    saving = f"--save {tmp_path}/saved --tensorboard-dir {tmp_path}/board"
    job = jobs.run(spec, f"{saving} --ntp-inject-fault 1@3", probe={"features": True}, **options)
    stock = jobs.run(spec, f"--save {tmp_path}/stocks", ntp=False, **options)
    assert blamed(job) == [1] and column(job, "source", "reconfigured")[0] == "peers"
    assert_near(job, stock, loss=0.02 if "--fp8" in flags else 0.005, norm=0.05)

    records = [each for each in probed(job, "features") if each["rank"] == spec.tp * spec.dp - 1]
    before, after = records[0], records[-1]
    assert before["time"] < column(job, "time", "fault")[0] < after["time"]
    for field, flag in {
        "overlapped": "--tp-comm-overlap",
        "fp8_weights": "--fp8-param-gather",
        "planned": "--overlap-moe-expert-parallel-comm",
        "delays": "--delay-wgrad-compute",
        "expert_buffers": "--moe-flex-dispatcher-backend",
        "overlaps_reduction": "--overlap-grad-reduce",
        "overlaps_gather": "--overlap-param-gather",
    }.items():
        assert bool(after[field]) == (flag in flags), field
