"""Writes a GGUF file of random weights in the shape of a config.json, for llmctl bench and llama-bench.

With --hollow only the header takes space, which serves llmctl bench --load-format dummy.
"""

import argparse
import functools
import json
import math
import random
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Kind(NamedTuple):
    number: int
    block_values: int
    block_bytes: int
    # The bytes before and after a block's random ones. They give its weights about the size of a real model's.
    head: bytes = b""
    tail: bytes = b""


F32, F16 = Kind(0, 1, 4), Kind(1, 1, 2)
Q4_0, Q8_0 = Kind(2, 32, 18, struct.pack("<e", 4e-3)), Kind(8, 32, 34, struct.pack("<e", 2.5e-4))
Q4_K, Q6_K = Kind(12, 256, 144, struct.pack("<ee", 1e-4, 7.5e-4)), Kind(14, 256, 210, tail=struct.pack("<e", 1.5e-5))
MXFP4 = Kind(39, 32, 17, bytes([120]))
# Random layers make all tokens alike, and so send them to the same experts, unless the embeddings are this large.
LOUD_Q8_0 = Q8_0._replace(head=struct.pack("<e", 0.055))
# The kinds of most matrices, of those that a mix favours, and of the head.
TYPES = {"f16": (F16, F16, F16), "q8_0": (Q8_0, Q8_0, Q8_0), "q4_0": (Q4_0, Q4_0, Q6_K), "q4_k_m": (Q4_K, Q6_K, Q6_K)}
TYPES["mxfp4_moe"] = TYPES["q8_0"]  # but for the experts
ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}
ALIGNMENT = 32
# A prime, so that repeats of a pattern never line up with rows.
PATTERN_BLOCKS = 65_537


class Tensor(NamedTuple):
    name: str
    kind: Kind
    shape: list[int]

    def size(self) -> int:
        return -(-math.prod(self.shape) // self.kind.block_values * self.kind.block_bytes // ALIGNMENT) * ALIGNMENT


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def entry(key: str, value: str | float) -> bytes:
    if isinstance(value, str):
        return text(key) + struct.pack("<I", 8) + text(value)
    return text(key) + (struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value))


@functools.cache
def pattern(kind: Kind, constant: bool) -> bytes:
    """Returns some megabytes of blocks."""
    if kind in (F32, F16):
        values = [1.0 if constant else random.gauss(0, 0.02) for _ in range(PATTERN_BLOCKS)]
        return struct.pack(f"<{PATTERN_BLOCKS}{'f' if kind == F32 else 'e'}", *values) * 32
    free = kind.block_bytes - len(kind.head) - len(kind.tail)
    # Q4_0's codes run from -8 to 7, so scales of one sign would give every row the same bias.
    heads = [kind.head, struct.pack("<e", -4e-3) if kind == Q4_0 else kind.head]
    return b"".join(random.choice(heads) + random.randbytes(free) + kind.tail for _ in range(PATTERN_BLOCKS))


def head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def expert_count(config: dict[str, Any]) -> int:
    return int(config.get("num_experts") or config.get("num_local_experts") or 0)


def expert_width(config: dict[str, Any]) -> int:
    return int(config.get("moe_intermediate_size") or config["intermediate_size"])


def metadata(config: dict[str, Any]) -> dict[str, str | float]:
    architecture = ARCHITECTURES[config["model_type"]]
    own = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": config["num_hidden_layers"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.freq_base": float(config["rope_theta"]),
    }
    if expert_count(config):
        own["expert_count"], own["expert_used_count"] = expert_count(config), config["num_experts_per_tok"]
        own["expert_feed_forward_length"] = expert_width(config)
    if config["model_type"] == "gpt_oss":
        own["attention.sliding_window"], rope = config["sliding_window"], config["rope_scaling"]
        own["rope.scaling.type"], own["rope.scaling.factor"] = rope["rope_type"], float(rope["factor"])
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    general: dict[str, str | float] = {"general.architecture": architecture, "tokenizer.ggml.model": "none"}
    return general | {f"{architecture}.{key}": value for key, value in own.items()}


def layer(config: dict[str, Any], usual: Kind, finer: Kind, in_experts: Kind | None) -> Iterator[Tensor]:
    hidden, head, oss = config["hidden_size"], head_size(config), config["model_type"] == "gpt_oss"
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    yield Tensor("attn_norm.weight", F32, [hidden])
    for name, kind, rows in (("q", usual, queries), ("k", usual, keys), ("v", finer, keys)):
        yield Tensor(f"attn_{name}.weight", kind, [rows, hidden])
        if config["model_type"] == "qwen2" or oss:
            yield Tensor(f"attn_{name}.bias", F32, [rows])
        if config["model_type"].startswith("qwen3") and name != "v":
            yield Tensor(f"attn_{name}_norm.weight", F32, [head])
    yield Tensor("attn_output.weight", usual, [hidden, queries])
    if oss:
        yield Tensor("attn_output.bias", F32, [hidden])
        yield Tensor("attn_sinks.weight", F32, [config["num_attention_heads"]])
        yield Tensor("ffn_gate_inp.bias", F32, [expert_count(config)])
    yield Tensor("post_attention_norm.weight" if oss else "ffn_norm.weight", F32, [hidden])
    suffix, experts, inner = "", [], config["intermediate_size"]
    if expert_count(config):
        suffix, experts, inner = "_exps", [expert_count(config)], expert_width(config)
        usual, finer = in_experts or usual, in_experts or finer
        yield Tensor("ffn_gate_inp.weight", F32, [*experts, hidden])
    for name, kind in (("gate", usual), ("up", usual), ("down", finer)):
        rows, cols = (hidden, inner) if name == "down" else (inner, hidden)
        yield Tensor(f"ffn_{name}{suffix}.weight", kind, [*experts, rows, cols])
        if oss:
            yield Tensor(f"ffn_{name}{suffix}.bias", F32, [*experts, rows])


def tensors(config: dict[str, Any], usual: Kind, finer: Kind, head: Kind, in_experts: Kind | None) -> Iterator[Tensor]:
    table, layers, tied = [config["vocab_size"], config["hidden_size"]], config["num_hidden_layers"], config.get("tie_word_embeddings")
    yield Tensor("token_embd.weight", head if tied else LOUD_Q8_0 if expert_count(config) else usual, table)
    yield Tensor("output_norm.weight", F32, table[1:])
    if not tied:
        yield Tensor("output.weight", head, table)
    for i in range(layers):
        # A mix spends more bits on the first and the last eighth of the layers, and on every third between them.
        favoured = i < layers // 8 or i >= 7 * layers // 8 or (i - layers // 8) % 3 == 2
        yield from (t._replace(name=f"blk.{i}.{t.name}") for t in layer(config, usual, finer if favoured else usual, in_experts))


def header(entries: dict[str, str | float], listed: list[Tensor]) -> bytes:
    data, offset = b"GGUF" + struct.pack("<IQQ", 3, len(listed), len(entries)), 0
    data += b"".join(entry(key, value) for key, value in entries.items())
    for t in listed:
        data += text(t.name) + struct.pack(f"<I{len(t.shape)}QIQ", len(t.shape), *reversed(t.shape), t.kind.number, offset)
        offset += t.size()
    return data + bytes(-len(data) % ALIGNMENT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", type=str.lower, choices=TYPES, default="q4_k_m")
    parser.add_argument("--hollow", action="store_true")
    args = parser.parse_args()
    config = json.loads(args.config.read_bytes())
    if config.get("model_type") not in ARCHITECTURES:
        parser.error(f"the model_type is {config.get('model_type')!r}, and this writes {', '.join(ARCHITECTURES)}")
    listed = list(tensors(config, *TYPES[args.type], MXFP4 if args.type == "mxfp4_moe" else None))
    for t in listed:
        if t.shape[-1] % t.kind.block_values:
            parser.error(f"{t.name} has rows of {t.shape[-1]}, and {args.type} needs a multiple of {t.kind.block_values}")
    with args.out.open("wb") as out:
        out.write(header(metadata(config), listed))
        if args.hollow:
            out.truncate(out.tell() + sum(map(Tensor.size, listed)))
            return
        random.seed(0)
        for t in listed:
            blocks, left = memoryview(pattern(t.kind, "norm" in t.name)), t.size()
            while left:
                left -= out.write(blocks[:left])


if __name__ == "__main__":
    main()
