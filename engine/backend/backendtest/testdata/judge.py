"""Runs transformers on a model and saves what the back ends must match.

  judge.py fixtures [CASE...]       rewrites cases/ beside this file
  judge.py greedy MODEL             rewrites greedy.json from SmolLM2-135M-Instruct's folder
  judge.py wide OUT                 two layers at the widths of some real models
  judge.py config CONFIG OUT        made-up weights for any config.json
  judge.py checkpoint MODEL OUT     a real checkpoint, whole or cut down

The last three write a folder for each case under OUT. Set LLMD_JUDGE_DIR=OUT and
the back ends' tests run those too. A GPU is used if torch sees one.
"""

import argparse
import json
import math
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from cases import SMALL, WIDE, Case, Config
from routing import decisive_tokens
from safetensors.torch import load_file, save_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TAIL = 64
# The reference back end judges -q on a checkpoint with no more weights than this.
FEW_WEIGHTS = 30_000_000
CACHES = {"fp8_e4m3": (torch.float8_e4m3fn, 448), "fp8_e5m2": (torch.float8_e5m2, 57344), "int8": (torch.int8, 127)}
FOR_IMAGES = ("model.vision_tower.", "model.multi_modal_projector.")
OF_TEXT = ("model.layers.", "model.embed_tokens", "model.per_layer_", "model.norm.", "lm_head.")
# Gemma 3 always has an encoder of images, which is kept small.
SMALL_ENCODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
hf: Any = transformers  # its factories are untyped

Tensors = dict[str, torch.Tensor]


def noise(name: str, count: int) -> torch.Tensor:
    """Returns 32-bit hashes of 0, 1, ..., as noise in fixtures.go does."""
    x = (torch.arange(count, device=DEVICE) * 0x9E3779B1 + zlib.crc32(name.encode())) & 0xFFFFFFFF
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = ((x ^ (x >> shift)) * factor) & 0xFFFFFFFF
    return x ^ (x >> 16)


def made_up_tokens(length: int, vocab: int) -> list[int]:
    tokens: list[int] = (noise("text", length) % (vocab - 1)).tolist()
    return tokens


def recipe(name: str, shape: list[int], case: Case) -> dict[str, Any]:
    """Chooses a uniform range for a tensor: attention is sharp and every weight matters."""
    mean, spread = 0.0, math.sqrt(3 / shape[-1])
    family = case.config["model_type"]
    if name.endswith("q_norm.weight") and family.startswith("gemma4"):  # whose scores have no other scale
        mean, spread = (round(x / math.sqrt(shape[0]), 4) for x in (1.3, 0.8))
    elif name.endswith(("q_norm.weight", "k_norm.weight")):
        mean, spread = 1.3, 0.8
    elif name == "model.norm.weight" and family.startswith("gemma"):  # or the tied head would only repeat each token
        mean, spread = 0.0, 1.7
    elif name.endswith("layer_scalar"):
        mean, spread = 0.7, 0.2
    elif name.endswith("router.scale"):
        mean, spread = (round(x * math.sqrt(shape[0]), 4) for x in (1.0, 0.5))
    elif "norm" in name or name.endswith("per_expert_scale"):
        mean, spread = 1.0, 0.5
    elif name.endswith("A_log"):  # memories of a few tokens up to the whole text
        mean, spread = -2.5, 2.0
    elif name.endswith("dt_bias"):
        spread = 1.5
    elif name.endswith("sinks"):
        mean, spread = 2.0, 2.0
    elif family == "gpt_oss" and name.endswith("_proj"):  # stored transposed
        spread = math.sqrt(3 / shape[1])
    elif name.endswith((".bias", "_proj_bias")):
        spread = 0.7
    elif "embed_tokens" in name and not case.config.get("tie_word_embeddings"):
        spread = math.sqrt(3) * case.residual_gain
    elif "embed_tokens" in name or "lm_head" in name:
        spread *= 2
    elif "q_proj" in name or "k_proj" in name or "qkv_proj" in name:
        spread *= 1.4
    elif "o_proj" in name or "down_proj" in name:
        spread *= case.residual_gain
    if "norm" in name and family.startswith(("qwen3_5", "gemma3")) and "linear_attn" not in name:
        mean = round(mean - 1, 4)  # these store their scale less 1
    if case.wrapper == "gemma3":
        name = f"language_model.{name}"
    elif case.wrapper:
        name = name.replace("model.", "model.language_model.", 1)
    return {"name": name, "shape": shape, "mean": mean, "spread": round(spread, 4)}


def recipes(case: Case) -> list[dict[str, Any]]:
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**json.loads(json.dumps(case.config))))
    gains = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    shapes = {name: list(p.shape) for name, p in [*model.named_parameters(), *gains]}
    return [recipe(name, shape, case) for name, shape in unstacked(shapes, case).items()]


def unstacked(shapes: dict[str, list[int]], case: Case) -> dict[str, list[int]]:
    """Gives each expert modules of its own, as most published checkpoints do."""
    if not case.expert_names:
        return shapes
    block, gate, up, down = case.expert_names
    stored = {}
    for name, shape in shapes.items():
        experts, _, last = name.replace(".mlp.", f".{block}.").rpartition(".")
        parts = {"gate_up_proj": [gate, up], "down_proj": [down]}.get(last)
        if not parts:
            stored[f"{experts}.{last}"] = shape
            continue
        stored |= {f"{experts}.{e}.{p}.weight": [shape[1] // len(parts), shape[2]] for e in range(shape[0]) for p in parts}
    return stored


def cook(tensor: dict[str, Any], dtype: str) -> torch.Tensor:
    unit = noise(tensor["name"], math.prod(tensor["shape"])).double() / 2**31 - 1
    values: torch.Tensor = unit * tensor["spread"] + tensor["mean"]
    return values.float().to(getattr(torch, dtype)).reshape(tensor["shape"]).cpu()


def save_checkpoint(folder: Path, config: Config, tensors: Tensors, shards: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def load(folder: Path, dtype: torch.dtype, context: int) -> Any:
    model, report = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    report["missing_keys"] = [key for key in report["missing_keys"] if not key.startswith(FOR_IMAGES)]
    if any(report.values()):
        raise SystemExit(f"{folder} does not fit its config: {report}")
    rotary = model.to(DEVICE).get_decoder().rotary_emb
    if rotary.rope_type in ("dynamic", "longrope"):  # llmd fixes these from the context length
        rotary.inv_freq, _ = ROPE_INIT_FUNCTIONS[rotary.rope_type](model.config, DEVICE, seq_len=context)
        rotary.rope_type = "default"
    return model


def eight_bit_cache(kind: str) -> Any:
    """Returns a cache that keeps of each token and head what that type can, under a scale of its own."""
    dtype, limit = CACHES[kind]

    def kept(states: torch.Tensor) -> torch.Tensor:
        scale = states.float().abs().amax(-1, keepdim=True) / limit
        scaled = (states.float() / scale).clamp(-limit, limit)
        return ((scaled if dtype.is_floating_point else scaled.round()).to(dtype).float() * scale).to(states.dtype)

    cache = hf.DynamicCache()
    update = cache.update
    cache.update = lambda keys, values, *rest, **named: update(kept(keys), kept(values), *rest, **named)
    return cache


def judge(folder: Path, tokens: list[int], stride: int = 1, cache: str = "") -> tuple[dict[str, Any], bytes]:
    """Returns the bfloat16 run's distance from the float32 run, and the float32 run's logits."""
    length = len(tokens)
    kept = [p for p in range(length) if p % stride == 0 or p >= length - TAIL]
    runs, peak = [], 0.0
    for dtype in (torch.float32, torch.bfloat16):
        out = load(folder, dtype, length)(
            torch.tensor([tokens], device=DEVICE),
            past_key_values=eight_bit_cache(cache) if cache else None,
            output_hidden_states=True,
        )
        runs.append(out.logits[0, kept].double().log_softmax(-1))
        peak = max(h.abs().max().item() for h in out.hidden_states)
    exact, rounded = runs
    kl = (exact.exp() * (exact - rounded)).sum(-1)
    verdict = {"length": length, "mean_kl": kl.mean().item(), "worst_kl": kl.max().item(), "peak_residual": peak}
    print(folder.name, cache, verdict)
    if stride > 1:
        verdict["positions"] = kept
    # With the best at 0, float16 is finest where the probability is.
    logits = (exact - exact.max(-1, keepdim=True).values).half().cpu()
    return verdict, logits.numpy().astype("<f2").tobytes()


def write_verdict(folder: Path, verdict: dict[str, Any], logits: bytes, variant: str = "") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"judge{variant}.json").write_text(json.dumps(verdict, separators=(",", ":")) + "\n")
    (folder / f"logits{variant}.f16").write_bytes(logits)


def make_up(case: Case, out: Path, keep_weights: bool) -> None:
    """Judges a made-up model. Without its weights, the verdict says how to make them again."""
    tensors, config = recipes(case), case.config
    if case.wrapper:
        tied = config.get("tie_word_embeddings", False)
        config = {"model_type": case.wrapper, "text_config": config, "tie_word_embeddings": tied}
        config |= {"vision_config": SMALL_ENCODER} if case.wrapper == "gemma3" else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = (out if keep_weights else Path(scratch)) / case.name
        save_checkpoint(folder, config, {t["name"]: cook(t, case.dtype) for t in tensors}, case.shards)
        vocab = hf.AutoConfig.from_pretrained(folder).get_text_config().vocab_size
        tokens = made_up_tokens(case.length, vocab)
        decisive = tokens if keep_weights else decisive_tokens(load(folder, torch.float32, case.length), tokens)
        verdict, logits = judge(folder, decisive, case.stride)
        if decisive != tokens:
            verdict["tokens"] = tokens = decisive
        for cache in CACHES if case.caches else ():
            write_verdict(out / case.name, *judge(folder, tokens, case.stride, cache), variant=f"-{cache}")
    if not keep_weights:
        verdict["recipe"] = {"config": config, "dtype": case.dtype, "shards": case.shards, "tensors": tensors}
    write_verdict(out / case.name, verdict, logits)


def cut_config(path: Path, layers: int | None, vocab: int | None) -> Config:
    """Of a multimodal model, returns the text model's config."""
    config: Config = json.loads(path.read_text())
    if "text_config" in config:
        whole = hf.AutoConfig.for_model(**config)
        config = json.loads(whole.get_text_config().to_json_string(use_diff=False))
        config["tie_word_embeddings"] |= whole.tie_word_embeddings
    if layers:
        cut = max(0, config["num_hidden_layers"] - layers)
        config["num_hidden_layers"] -= cut
        if config.get("layer_types"):
            config["layer_types"] = config["layer_types"][:layers]
        if config.get("num_kv_shared_layers"):
            config["num_kv_shared_layers"] = max(0, config["num_kv_shared_layers"] - cut)
        if config.get("per_layer_config"):
            config["per_layer_config"] = {i: own for i, own in config["per_layer_config"].items() if int(i) < layers}
    if vocab:
        config["vocab_size"] = min(vocab, config["vocab_size"])
        config |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return config


def cut_checkpoint(args: argparse.Namespace) -> None:
    config = cut_config(args.source / "config.json", args.layers, args.vocab)
    vocab, tensors = config["vocab_size"], {}
    for file in sorted(args.source.glob("model*.safetensors")):
        for stored, tensor in load_file(file).items():
            name = stored.replace("language_model.", "")
            if not name.startswith(OF_TEXT):
                continue
            if name.startswith("model.layers.") and int(name.split(".")[2]) >= config["num_hidden_layers"]:
                continue
            tensors[name] = tensor[:vocab] if "embed_tokens" in name or "lm_head" in name else tensor
    tokens = made_up_tokens(args.length, vocab)
    if args.text:
        encoded = hf.AutoTokenizer.from_pretrained(args.source).encode(args.text.read_text())
        tokens = [token for token in encoded if token < vocab][: args.length]
    folder = args.out / (args.name or args.source.name)
    save_checkpoint(folder, config, tensors, 1)
    verdict, logits = judge(folder, tokens)
    small = sum(tensor.numel() for tensor in tensors.values()) <= FEW_WEIGHTS
    write_verdict(folder, verdict | {"tokens": tokens, "quantise": small}, logits)
    if args.greedy:
        write_greedy(folder, args.source, folder)


def write_greedy(folder: Path, tokenizer_folder: Path, out: Path) -> None:
    model, tokenizer = load(folder, torch.float32, 0), hf.AutoTokenizer.from_pretrained(tokenizer_folder)
    answers = []
    for question in (
        "What is the capital of France?",
        "Write a Python function that adds two numbers.",
        "Why is ice slippery?",
    ):
        encoded = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        prompt = [token for token in encoded["input_ids"] if token < model.config.vocab_size]
        ids = torch.tensor([prompt], device=DEVICE)
        generated = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=32,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(generated.logits).topk(2)
        answers.append(
            {
                "prompt": prompt,
                "tokens": best.indices[:, 0].tolist(),
                "margins": [round(m, 3) for m in (best.values[:, 0] - best.values[:, 1]).tolist()],
            }
        )
    (out / "greedy.json").write_text(json.dumps(answers, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("fixtures").add_argument("cases", nargs="*")
    verbs.add_parser("greedy").add_argument("source", type=Path)
    wide = verbs.add_parser("wide")
    wide.add_argument("out", type=Path)
    wide.add_argument("--only", choices=[case.name for case in WIDE])
    wide.add_argument("--length", type=int, help="tokens, in place of each case's own number")
    for name in ("config", "checkpoint"):
        verb = verbs.add_parser(name)
        verb.add_argument("source", type=Path)
        verb.add_argument("out", type=Path)
        verb.add_argument("--name", help="of the case's folder")
        verb.add_argument("--layers", type=int, default=2 if name == "config" else None, help="the most to keep")
        verb.add_argument("--vocab", type=int, help="the most token ids to keep")
        verb.add_argument("--length", type=int, default=300, help="tokens to judge")
    verbs.choices["config"].add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    verbs.choices["checkpoint"].add_argument("--text", type=Path, help="a file to tokenize, in place of random ids")
    verbs.choices["checkpoint"].add_argument(
        "--greedy", action="store_true", help="add its answers, so that the case can serve as LLMD_TEST_MODEL"
    )
    args = parser.parse_args()

    torch.set_grad_enabled(False)
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    if args.verb == "fixtures":
        for case in SMALL:
            if case.name in args.cases or not args.cases:
                make_up(case, HERE / "cases", keep_weights=False)
    elif args.verb == "greedy":
        write_greedy(args.source, args.source, HERE)
    elif args.verb == "wide":
        for case in WIDE:
            if args.only in (None, case.name):
                make_up(replace(case, length=args.length or case.length), args.out, keep_weights=True)
    elif args.verb == "config":
        config = cut_config(args.source, args.layers, args.vocab)
        config.pop("quantization_config", None)  # made-up weights are plain
        make_up(Case(args.name or args.source.stem, config, args.dtype, args.length), args.out, keep_weights=True)
    else:
        cut_checkpoint(args)


if __name__ == "__main__":
    main()
