# Stands in for the model hub in count_bridge_recipes.py. Each model has its type in Transformers,
# its architecture, and those of its published sizes that are not that type's defaults: layers,
# hidden size, FFN size, heads and KV heads, and then any others by name. They were not read from the
# hub. A verdict depends on the kinds of layer, and on sizes only as far as they must divide.
llama:
  architecture: LlamaForCausalLM
  common: {vocab_size: 128256, max_position_embeddings: 131072}
  meta-llama/Llama-2-70b-hf: [80, 8192, 28672, 64, 8, {vocab_size: 32000}]
  meta-llama/Llama-3.2-1B: [16, 2048, 8192, 32, 8, {tie_word_embeddings: true}]
  meta-llama/Llama-3.2-3B: [28, 3072, 8192, 24, 8, {tie_word_embeddings: true}]
  meta-llama/Meta-Llama-3-8B: &llama-8b [32, 4096, 14336, 32, 8]
  meta-llama/Meta-Llama-3-70B: &llama-70b [80, 8192, 28672, 64, 8]
  meta-llama/Meta-Llama-3.1-8B: *llama-8b
  meta-llama/Meta-Llama-3.1-70B: *llama-70b
  meta-llama/Meta-Llama-3.1-405B: [126, 16384, 53248, 128, 8]
qwen2:
  architecture: Qwen2ForCausalLM
  Qwen/Qwen2-0.5B: &qwen-half [24, 896, 4864, 14, 2, {tie_word_embeddings: true}]
  Qwen/Qwen2-1.5B: &qwen-small [28, 1536, 8960, 12, 2, {tie_word_embeddings: true}]
  Qwen/Qwen2-7B: &qwen-7b [28, 3584, 18944, 28, 4]
  Qwen/Qwen2-72B: &qwen-72b [80, 8192, 29568, 64, 8]
  Qwen/Qwen2.5-0.5B: *qwen-half
  Qwen/Qwen2.5-1.5B: *qwen-small
  Qwen/Qwen2.5-7B: *qwen-7b
  Qwen/Qwen2.5-14B: [48, 5120, 13824, 40, 8]
  Qwen/Qwen2.5-32B: [64, 5120, 27648, 40, 8]
  Qwen/Qwen2.5-72B: *qwen-72b
qwen3:
  architecture: Qwen3ForCausalLM
  Qwen/Qwen3-0.6B: [28, 1024, 3072, 16, 8, {tie_word_embeddings: true}]
  Qwen/Qwen3-1.7B: [28, 2048, 6144, 16, 8, {tie_word_embeddings: true}]
  Qwen/Qwen3-4B: [36, 2560, 9728, 32, 8, {tie_word_embeddings: true}]
  Qwen/Qwen3-8B: [36, 4096, 12288, 32, 8]
  Qwen/Qwen3-14B: [40, 5120, 17408, 40, 8]
  Qwen/Qwen3-32B: [64, 5120, 25600, 64, 8]
qwen3_moe:
  architecture: Qwen3MoeForCausalLM
  common: {head_dim: 128, norm_topk_prob: true}
  Qwen/Qwen3-30B-A3B: [48, 2048, 6144, 32, 4]
  Qwen/Qwen3-235B-A22B: [94, 4096, 12288, 64, 4, {moe_intermediate_size: 1536}]
qwen3_next:
  architecture: Qwen3NextForCausalLM
  Qwen/Qwen3-Next-80B-A3B-Instruct: [48, 2048, 5632, 16, 2, {full_attention_interval: 4}]
deepseek_v3:
  architecture: DeepseekV3ForCausalLM
  common: {scoring_func: sigmoid, topk_method: noaux_tc, moe_layer_freq: 1}
  deepseek-ai/DeepSeek-V3: [61, 7168, 18432, 128, 128, {num_nextn_predict_layers: 1}]
  moonshotai/Moonlight-16B-A3B:
    - 27
    - 2048
    - 11264
    - 16
    - 16
    - {n_routed_experts: 64, num_experts_per_tok: 6, moe_intermediate_size: 1408, n_group: 1,
       topk_group: 1, n_shared_experts: 2, first_k_dense_replace: 1, q_lora_rank: null,
       vocab_size: 163840, num_nextn_predict_layers: 0}
  moonshotai/Kimi-K2-Instruct:
    - 61
    - 7168
    - 18432
    - 64
    - 64
    - {n_routed_experts: 384, n_group: 1, topk_group: 1, first_k_dense_replace: 1,
       vocab_size: 163840, num_nextn_predict_layers: 0}
glm4_moe:
  architecture: Glm4MoeForCausalLM
  common: {head_dim: 128, num_nextn_predict_layers: 1, attention_bias: true}
  zai-org/GLM-4.5-Air: [46, 4096, 10944, 96, 8]
  zai-org/GLM-4.5:
    - 92
    - 5120
    - 12288
    - 96
    - 8
    - {n_routed_experts: 160, moe_intermediate_size: 1536, first_k_dense_replace: 3}
gpt_oss:
  architecture: GptOssForCausalLM
  openai/gpt-oss-20b: [24, 2880, 2880, 64, 8, {num_local_experts: 32}]
  openai/gpt-oss-120b: [36, 2880, 2880, 64, 8]
olmoe:
  architecture: OlmoeForCausalLM
  allenai/OLMoE-1B-7B-0125: &olmoe [16, 2048, 1024, 16, 16]
  allenai/OLMoE-1B-7B-0924: *olmoe
nemotron_h:
  architecture: NemotronHForCausalLM
  common: {head_dim: 128, mamba_head_dim: 64, n_groups: 8, ssm_state_size: 128}
  nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16:
    - 52
    - 2688
    - 1856
    - 32
    - 2
    - {hybrid_override_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
       mamba_num_heads: 64, n_routed_experts: 128, num_experts_per_tok: 6,
       moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712}
  nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16:
    - 88
    - 4096
    - 2688
    - 32
    - 2
    - {hybrid_override_pattern:
         "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME",
       mamba_num_heads: 128, n_routed_experts: 512, num_experts_per_tok: 22, moe_latent_size: 1024,
       moe_intermediate_size: 2688, moe_shared_expert_intermediate_size: 5376,
       num_nextn_predict_layers: 1, mtp_hybrid_override_pattern: "*E"}
  nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16:
    - 42
    - 3136
    - 12544
    - 40
    - 8
    - {hybrid_override_pattern: "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
       mamba_num_heads: 96, mamba_head_dim: 80}
  nvidia/NVIDIA-Nemotron-3-Ultra-550B-A55B-BF16:
    - 108
    - 8192
    - 5120
    - 64
    - 2
    - {hybrid_override_pattern: "MEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEM*\
         EMEMEM*EMEMEMEM*EMEMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
       mamba_num_heads: 256, n_routed_experts: 512, num_experts_per_tok: 22, moe_latent_size: 2048,
       moe_intermediate_size: 5120, moe_shared_expert_intermediate_size: 10240,
       num_nextn_predict_layers: 1, mtp_hybrid_override_pattern: "*E"}
qwen3_5:
  architecture: Qwen3_5ForConditionalGeneration
  common: {vision_config: {}}
  Qwen/Qwen3.5-9B: &qwen35-9b [32, 4096, 12288, 16, 4]
  Qwen/Qwen3.5-9B-Base: *qwen35-9b
  Qwen/Qwen3.5-27B: [64, 5120, 17408, 24, 4, {linear_num_value_heads: 48}]
qwen3_5_moe:
  architecture: Qwen3_5MoeForConditionalGeneration
  common: {vision_config: {}}
  Qwen/Qwen3.5-35B-A3B: &qwen35-35b [40, 2048, 512, 16, 2]
  Qwen/Qwen3.5-35B-A3B-Base: *qwen35-35b
  Qwen/Qwen3.5-122B-A10B: [48, 3072, 1024, 32, 2, {linear_num_value_heads: 64}]
  Qwen/Qwen3.5-397B-A17B: [60, 4096, 1024, 32, 2, {linear_num_value_heads: 64, num_experts: 512}]
qwen3_vl:
  architecture: Qwen3VLForConditionalGeneration
  common: {vision_config: {}}
  Qwen/Qwen3-VL-8B-Instruct: [36, 4096, 12288, 32, 8]
qwen3_vl_moe:
  architecture: Qwen3VLMoeForConditionalGeneration
  common: {vision_config: {}}
  Qwen/Qwen3-VL-30B-A3B-Instruct: [48, 2048, 6144, 32, 4, {num_experts: 128}]
  Qwen/Qwen3-VL-235B-A22B-Instruct: [94, 4096, 12288, 64, 4, {num_experts: 128}]
exaone4:
  architecture: Exaone4ForCausalLM
  LGAI-EXAONE/EXAONE-4.0-1.2B: [30, 2048, 4096, 32, 8, {tie_word_embeddings: true}]
