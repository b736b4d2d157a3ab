import json

import pytest

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.flag_kinds import known_flags
from megatron_ntp.estimate.config.job_config import load_config, megatron_flags
from megatron_ntp.estimate.config.settings import Failures, Recovery

CLEAN = "num-layers: 2\nlr: 1e-4\nswiglu: true\nfailures:\n  blast-radius: 2\n"
LLAMA_3_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}

MIXTRAL = LLAMA_3_8B | {
    "model_type": "mixtral",
    "vocab_size": 32000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
QWEN_MOE = {  # Qwen1.5-MoE-A2.7B
    "model_type": "qwen2_moe",
    "num_hidden_layers": 24,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 8192,
    "vocab_size": 151936,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "norm_topk_prob": False,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "max_position_embeddings": 163840,
    "vocab_size": 129280,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_scaling": {"type": "yarn", "factor": 40},
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="job.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("# caf\xe9\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace("num-layers: 2", '--num_layers: "2"').replace("true", "Yes"),
        CLEAN.replace("1e-4", "0.0001").replace(": 2", ": 2.0") + "bf16: false\n",
        f"---\n{CLEAN}---\n",
    ],
)
def test_a_config_as_people_save_it(write, content):
    assert megatron_flags(write(content)) == ["--num-layers", "2", "--lr", "0.0001", "--swiglu"]
    assert load_config(write(content)).failures.blast_radius == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_value_keeps_its_letters_in_each_encoding(write, encoding):
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    path = write(f"{mark}save: /donn\xe9es/\u20ac\r".encode(encoding))
    assert load_config(path).flags["save"] == "/donn\xe9es/\u20ac"


def test_a_comment_in_any_other_encoding_does_no_harm(write):
    path = write(f"# \u8a2d\u5b9a\u3001\n{CLEAN}".encode("shift_jis"))
    assert load_config(path).flags["num-layers"] == 2


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"PK\3\4\0", "not a text")])
def test_a_file_without_text_is_named(write, content, message):
    with pytest.raises(UserError, match=f"job.yaml: .*{message}"):
        load_config(write(content))


def test_each_kind_of_setting_is_read(write):
    config = load_config(
        write(
            "failures: {hardware-share: .5, days: 1e2, gpus-lost: {GPU: 1, NIC: 02}}\n"
            "recovery: {repack: yes, guest_speed: Degree, restart-seconds: 0}\n"
        )
    )
    assert config.failures == Failures(hardware_share=0.5, days=100, gpus_lost={"gpu": 1, "nic": 2})
    assert config.recovery == Recovery(repack=True, degraded_speed="degree", restart_seconds=0)


def test_lists_and_words_that_yaml_would_misread(write):
    path = write(
        "data-path: [0.3, a, 0.7, b]\nsplit: 98,2,0\nntp-power-boost: off\n"
        "ntp-failed-ranks: [3, 6]\nntp-inject-fault: [1@2, 3@4:backward]\nseed: 010\n"
    )
    assert " ".join(megatron_flags(path)) == (
        "--data-path 0.3 a 0.7 b --split 98,2,0 --ntp-power-boost off --ntp-failed-ranks 3,6 "
        "--ntp-inject-fault 1@2 --ntp-inject-fault 3@4:backward --seed 10"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hiden-size: 8", "unknown key 'hiden-size'; did you mean 'hidden-size'"),
        ("tp: 8", "did you mean 'tensor-model-parallel-size'"),
        ("blast-radius: 2", "indent it under 'failures:'"),
        ("recovery: {restart-second: 2}", "did you mean 'restart-seconds'"),
        ("num_layers: 4", "num-layers is already set at .*job.yaml:1"),
        ("hidden-size: 4,096", "must be a number, not '4,096'; write it with no comma"),
        ("hidden-size: 1.5", "must be a whole number"),
        ("hidden-size: 0", "must be at least 1"),
        ("hidden-size:", "has no value"),
        ("lr: .nan", "must be a number"),
        ("swiglu: maybe", "must be true or false"),
        ("normalization: rms", "must be one of LayerNorm, RMSNorm"),
        ("ntp-spares: -1", "is not at least 0"),
        ("hardware: v100", "neither a file nor one of a100"),
        ("failures: {hardware-share: 78}", "must be from 0 to 1"),
        ("failures: {days: 0}", "days must be above 0, not 0"),
        ("failures: {gpus-lost: {GPU: 0}}", "gpu must be at least 1, not 0"),
        ("recovery: {max-gpu-power: 0.3}", "must be a multiple of the normal limit"),
        ("recovery: {guest-speed: fast}", "must be one of degree, measured"),
        ("save: \u201cdir\u201d", "typographic quotes"),
        ("data-path: [a", "not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, line, message):
    with pytest.raises(UserError, match=f"job.yaml:2: .*{message}"):
        load_config(write(f"num-layers: 2\n{line}\n"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("world-size=5", "not a multiple of a replica's 2 GPUs"),
        ("global-batch-size=6", "global-batch-size 6 is not a multiple"),
        ("tensor-model-parallel-size=3", "does not divide 4 heads"),
        ("ntp-min-tp-size=3", "ntp-min-tp-size 3 is above tensor-model-parallel-size 2"),
        ("num-layers=", "num-layers is not set"),
        ("expert-model-parallel-size=2", "does not divide 0 experts"),
        ("world-size", "expected KEY=VALUE"),
    ],
)
def test_a_job_that_cannot_be_is_named(cli, configs, override, message):
    assert message in cli("simulate", configs / "tiny.yaml", "--set", override, status=2)


def test_a_hugging_face_config_stands_for_the_model(write, configs):
    shipped = load_config(configs / "llama3-8b.yaml").job().model
    alone = write(json.dumps(LLAMA_3_8B), "config.json")
    assert load_config(alone, ["world-size=8"]).job().model == shipped
    named = load_config(write("hf-config: config.json\nworld-size: 8\nnum-layers: 4\n"))
    assert (named.job().model.layers, named.flags["rotary-base"]) == (4, 500000)


@pytest.mark.parametrize(
    ("name", "config"), [("mixtral-8x7b", MIXTRAL), ("deepseek-v3", DEEPSEEK_V3)]
)
def test_a_hugging_face_mixture_is_the_shipped_one(write, configs, name, config):
    loaded = load_config(write(json.dumps(config), "c.json"), ["world-size=8", "seq-length=4096"])
    assert loaded.job().model == load_config(configs / f"{name}.yaml").job().model
    assert "moe-router-pre-softmax" not in loaded.flags


EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "n_routed_experts": 8}
LATENTS = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
SHARED = EXPERTS | {"n_shared_experts": 2, "first_k_dense_replace": 1}
ALTERNATING = 16 * ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model_type": "deepseek_v2"} | SHARED | LATENTS, "--moe-router-pre-softmax"),
        ({"model_type": "kimi_k2"} | SHARED | LATENTS, "--moe-layer-freq ([0]*1+[1]*31)"),
        (
            {"model_type": "glm4_moe", "use_qk_norm": True, "attention_bias": False} | SHARED,
            "--moe-shared-expert-intermediate-size 256",
        ),
        (
            {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2}
            | {"sliding_window": 128, "layer_types": ALTERNATING, "swiglu_limit": 7.0},
            "--window-size 127,0 --window-attn-skip-freq 2",
        ),
        (
            {"model_type": "mimo", "sliding_window": 9, "use_sliding_window": False},
            "--add-qkv-bias",
        ),
        (
            {"model_type": "ministral", "sliding_window": 64, "max_window_layers": 2},
            "--window-attn-skip-freq ([0]*2+[1]*30)",
        ),
        ({"model_type": "nemotron", "partial_rotary_factor": 0.5}, "--rotary-percent 0.5"),
        ({"model_type": "phi3", "sliding_window": 2048}, "--window-size 2047,0"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 4}, "--no-rope-freq 4"),
        ({"model_type": "starcoder2", "norm_epsilon": 1e-6}, "--norm-epsilon 1e-06"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_check_accepts_the_plan_for_an_architecture(cli, check, write, keys, expected):
    path = write(json.dumps(LLAMA_3_8B | keys), "config.json")
    job = "--global-batch-size 64 --seq-length 4096 --tensor-model-parallel-size 2 --world-size 32"
    kept = [word for choice in ("tp", "pp", "microbatch") for word in ("--keep", choice)]
    plan = cli("plan", path, *job.split(), *kept, "--top", 1, "--json", "--hardware", "h200")
    assert expected in " ".join(plan["flags"])
    assert (
        plan["notes"][-1] == "Add your own --lr, --train-iters, --eval-interval, tokenizer, data."
    )
    own = "--lr 1e-4 --train-iters 9 --eval-interval 9 --tokenizer-type NullTokenizer --mock-data"
    cluster = "--world-size", 32, "--hardware", "h200"
    verdict = check(*cluster, "--strict", "--json", *plan["flags"], *own.split())
    assert not verdict["unknown"]
    assert verdict["step_seconds"] == pytest.approx(plan["plans"][0]["step_seconds"])


def test_a_hugging_face_qwen_mixture(write):
    def load(**changes):
        return load_config(write(json.dumps(QWEN_MOE | changes), "config.json"), ["world-size=1"])

    assert round(load().job().model.parameters / 1e9, 1) == 14.3
    assert load().flags["moe-router-pre-softmax"] and load().flags["moe-shared-expert-gate"]
    sparse = load(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert sparse.job().model.kinds == ("*-", "*E", "*-", "*-", "*-", "*E")


@pytest.mark.parametrize("pattern", ["[0, 1, 1]", "([0] + [1] * 2)", "'[0,1,1]'"])
def test_a_pattern_of_expert_layers_is_written_as_megatron_takes_it(write, pattern):
    flags = megatron_flags(write(f"moe-layer-freq: {pattern}\n"))
    assert flags[1] in ("[0,1,1]", "([0]+[1]*2)")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "config.json:2: model_type must be one of"),
        ({"model_type": "mixtral"}, "config.json: missing num_experts, num_experts_per_tok"),
        ({"hidden_size": None}, "config.json: missing hidden_size"),
        ({"hidden_size": "wide"}, "config.json:4: hidden-size must be a number"),
    ],
)
def test_a_bad_hugging_face_config_is_named(write, change, message):
    with pytest.raises(UserError, match=message):
        load_config(write(json.dumps(LLAMA_3_8B | change, indent=2), "config.json"))


def test_the_list_of_flags_covers_the_installed_megatron():
    from scripts.list_megatron_flags import lines

    installed = {line.split()[0] for line in list(lines())[1:]}
    assert installed <= set(known_flags()), "run scripts/list_megatron_flags.py"
