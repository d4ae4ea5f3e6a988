"""The models that judge.py makes up."""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """A model and the length of its text. The weights and the tokens come from a hash."""

    name: str
    config: Config
    dtype: str = "bfloat16"
    length: int = 100
    shards: int = 1
    # Only every stride-th position, and the last few, are kept.
    stride: int = 1
    # Multiplies all that is added to the residual stream.
    residual_gain: float = 1.0
    # Also judges each 8-bit cache.
    caches: bool = False
    # The names of gate, up and down in a module for each expert, under that name of the block. Else experts are stacked.
    expert_names: tuple[str, ...] = ()
    # The multimodal model_type that the checkpoint is saved as.
    wrapper: str = ""


def shape(model_type: str, hidden: int, inner: int, heads: int, kv_heads: int, **more: Any) -> Config:
    return {
        "model_type": model_type,
        "vocab_size": 67,
        "num_hidden_layers": 2,
        "max_position_embeddings": 512,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | more


def llama3_rope(original: int) -> Config:
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_theta": 500000.0, "rope_scaling": scaling | {"original_max_position_embeddings": original}}


def yarn(original: int, **more: Any) -> Config:
    return {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original} | more


def phi(pairs: int, original: int, kind: str = "longrope") -> Config:
    short, long = ([round(1 + step * i, 3) for i in range(pairs)] for step in (0.04, 0.7))
    scaling = {"type": kind, "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": original, "rope_scaling": scaling, "pad_token_id": None}


def delta(key_heads: int, value_heads: int, key_dim: int, value_dim: int, interval: int, layers: int) -> Config:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "full_attention_interval": interval,
        "num_hidden_layers": layers,
    }


def gemma(kinds: str, window: int, **more: Any) -> Config:
    """Has a layer for each letter: s slides, and f is full."""
    layer_types = [{"s": "sliding_attention", "f": "full_attention"}[kind] for kind in kinds]
    return {"num_hidden_layers": len(kinds), "layer_types": layer_types, "sliding_window": window} | more


MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
SHARED = {"head_dim": 64, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 2}

SMALL = [
    Case("llama2-fp16-sharded", shape("llama", 160, 88, 2, 2), dtype="float16", shards=3, caches=True),
    Case(
        "llama3-odd",
        shape("llama", 56, 136, 7, 1, head_dim=64, vocab_size=1003, tie_word_embeddings=True, **llama3_rope(32)),
        length=49,
        caches=True,
    ),
    Case(
        "llama-linear-biases-fp32",
        shape("llama", 40, 104, 4, 2, head_dim=128, attention_bias=True, mlp_bias=True)
        | {"rope_scaling": {"type": "linear", "factor": 4}},
        dtype="float32",
    ),
    Case(
        "llama-dynamic",
        shape("llama", 72, 56, 3, 1, head_dim=64, max_position_embeddings=32)
        | {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1000.0}},
    ),
    Case("mistral-window", shape("mistral", 40, 72, 2, 1, head_dim=256, sliding_window=24), caches=True),
    Case(
        "qwen2-mixed",
        shape("qwen2", 40, 56, 2, 1, head_dim=64, use_sliding_window=True, sliding_window=37, max_window_layers=1),
        caches=True,
    ),
    Case(
        "qwen2-yarn",
        shape("qwen2", 88, 120, 6, 2, head_dim=64, sliding_window=8, rope_theta=1000000, rope_scaling=yarn(128)),
    ),
    Case("qwen3", shape("qwen3", 56, 88, 2, 1, rms_norm_eps=0.05, rope_theta=1000000), caches=True),
    Case(
        "qwen3-yarn-layer-types",
        shape("qwen3", 40, 72, 3, 3, head_dim=96, attention_bias=True, use_sliding_window=True, sliding_window=16)
        | {"layer_types": ["sliding_attention", "full_attention"]}
        | {"rope_parameters": yarn(128, rope_theta=1e4, truncate=False, beta_fast=8, mscale=1.5, mscale_all_dim=0.5)},
    ),
    Case("phi3-long-window", shape("phi3", 192, 56, 2, 2, sliding_window=47, **phi(48, 32))),
    Case("phi3-short", shape("phi3", 64, 72, 1, 1, **phi(32, 48, "su")), length=48),
    Case(
        "phi4-mini-partial",
        shape("phi3", 256, 40, 2, 1, partial_rotary_factor=0.75, tie_word_embeddings=True, **phi(48, 16)),
        length=49,
    ),
    Case(
        "mixtral",
        shape("mixtral", 48, 80, 4, 2, head_dim=64, num_local_experts=5, sliding_window=30),
        dtype="float16",
        expert_names=("block_sparse_moe", "w1", "w3", "w2"),
        length=64,
    ),
    Case(
        "qwen3-moe",
        shape("qwen3_moe", 64, 72, 3, 1, head_dim=64, moe_intermediate_size=48, num_experts=12, num_experts_per_tok=3)
        | {"norm_topk_prob": True},
        expert_names=("mlp", "gate_proj", "up_proj", "down_proj"),
        length=64,
        shards=2,
    ),
    Case(
        "qwen3-moe-stacked-partly-dense",
        shape(
            "qwen3_moe", 48, 72, 2, 1, head_dim=64, moe_intermediate_size=32, num_local_experts=6, num_hidden_layers=4
        )
        | {"num_experts_per_tok": 2, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        length=49,
    ),
    Case(
        "gpt-oss",
        shape("gpt_oss", 80, 96, 4, 2, head_dim=64, num_local_experts=8, num_experts_per_tok=2, sliding_window=21)
        | {"swiglu_limit": 1.5, "rope_theta": 150000, "rope_scaling": yarn(128, truncate=False)},
        length=64,
    ),
    Case("qwen3.5", shape("qwen3_5_text", 64, 72, 2, 1, **delta(1, 2, 128, 128, 2, 3)), length=64),
    Case(
        "qwen3.5-multimodal-yarn",
        shape("qwen3_5_text", 48, 56, 4, 2, head_dim=64, tie_word_embeddings=True, **delta(2, 6, 32, 48, 4, 3))
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
        | {"rope_parameters": yarn(128, rope_theta=1e4, **MROPE)},
        dtype="float16",
        wrapper="qwen3_5",
    ),
    Case(
        "qwen3.5-moe",
        shape("qwen3_5_moe_text", 48, 8, 2, 1, shared_expert_intermediate_size=32, **delta(2, 2, 32, 32, 2, 2))
        | SHARED,
        length=49,
        wrapper="qwen3_5_moe",
    ),
    Case(
        "qwen3.5-moe-wide-shared",
        shape("qwen3_5_moe_text", 48, 8, 2, 1, shared_expert_intermediate_size=64, **delta(1, 2, 32, 32, 2, 2))
        | SHARED,
        expert_names=("mlp", "gate_proj", "up_proj", "down_proj"),
        length=49,
    ),
    Case(
        "gemma3",
        shape("gemma3_text", 48, 80, 2, 1, num_hidden_layers=3, sliding_window_pattern=2, sliding_window=19)
        | {"query_pre_attn_scalar": 200, "final_logit_softcapping": 4.0, "tie_word_embeddings": True},
        length=64,
    ),
    Case(
        "gemma3-multimodal-linear",
        shape("gemma3_text", 64, 96, 4, 2, head_dim=64, query_pre_attn_scalar=48, attention_bias=True)
        | gemma("sf", 24, rope_scaling={"rope_type": "linear", "factor": 8.0}, tie_word_embeddings=True)
        | {"rope_theta": 5e4, "rope_local_base_freq": 300.0},
        dtype="float16",
        length=64,
        wrapper="gemma3",
        caches=True,
    ),
    Case(
        "gemma4-shared-caches",
        shape("gemma4_text", 48, 48, 2, 1, head_dim=64, global_head_dim=128, final_logit_softcapping=5.0)
        | gemma("ssfsf", 18, num_kv_shared_layers=2, use_double_wide_mlp=True, tie_word_embeddings=True)
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 67},
        length=56,
        wrapper="gemma4",
    ),
    Case(
        "gemma4-experts",
        shape("gemma4_text", 48, 64, 4, 2, head_dim=32, global_head_dim=64, hidden_size_per_layer_input=0)
        | gemma("sf", 21, attention_k_eq_v=True, num_global_key_value_heads=1, tie_word_embeddings=True)
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
        length=56,
    ),
    Case(
        "gemma4-unified-wide-heads",
        shape("gemma4_unified_text", 40, 56, 2, 2, attention_k_eq_v=True, tie_word_embeddings=True)
        | gemma("sf", 20, per_layer_config={"1": {"head_dim": 512, "num_key_value_heads": 1}}),
        length=49,
        wrapper="gemma4_unified",
    ),
    Case("huge-residual-fp16", shape("llama", 72, 88, 2, 1, head_dim=64), dtype="float16", residual_gain=2.0**15),
    Case(
        "long-window",
        shape("mistral", 40, 56, 2, 1, head_dim=64, sliding_window=70, max_position_embeddings=16384),
        length=8300,
        stride=97,
    ),
    Case(
        "long-llama3",
        shape("llama", 40, 56, 1, 1, head_dim=128, num_hidden_layers=1, max_position_embeddings=131072)
        | llama3_rope(8192),
        length=8300,
        stride=97,
        caches=True,
    ),
]

CUT = {"vocab_size": 8195, "max_position_embeddings": 32768}
TIED = {"tie_word_embeddings": True}

# A few layers of each of some real models.
# Mistral's window is narrowed so that the text passes it.
WIDE = [
    Case("llama-3.1-8b", shape("llama", 4096, 14336, 32, 8, rms_norm_eps=1e-5, **llama3_rope(8192)) | CUT, length=8300),
    Case("mistral-7b", shape("mistral", 4096, 14336, 32, 8, sliding_window=1000) | CUT, dtype="float16", length=1500),
    Case("qwen2.5-7b", shape("qwen2", 3584, 18944, 28, 4, rope_theta=1e6) | CUT, length=700, shards=2),
    Case("qwen3-4b", shape("qwen3", 2560, 9728, 32, 8, rope_theta=1e6, tie_word_embeddings=True) | CUT, length=700),
    Case("qwen3.5-9b", shape("qwen3_5_text", 4096, 12288, 16, 4, **delta(16, 32, 128, 128, 2, 2)) | CUT, length=1500),
    Case(
        "gemma-3-27b",
        shape("gemma3_text", 5376, 21504, 32, 16, head_dim=128, query_pre_attn_scalar=168)
        | gemma("sf", 1024, **CUT, **TIED),
        length=1500,
    ),
    Case(
        "gemma-4-31b",
        shape("gemma4_text", 5376, 21504, 32, 16, hidden_size_per_layer_input=0, final_logit_softcapping=30.0)
        | gemma("sf", 1024, attention_k_eq_v=True, num_global_key_value_heads=4, **CUT, **TIED),
        length=1500,
    ),
    Case(
        "gemma-4-e2b",
        shape("gemma4_text", 1536, 6144, 8, 1, vocab_size_per_layer_input=8195, use_double_wide_mlp=True)
        | gemma("sfsf", 512, num_kv_shared_layers=2, **CUT, **TIED),
        length=700,
    ),
]
