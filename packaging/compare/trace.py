"""Runs transformers in float32, and saves the residual stream before and after each attention and MLP.

`go run ./packaging/compare` calls this, and reads trace.json and trace.f32 from OUT.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

hf: Any = transformers  # its factories are untyped
SCORED = 16
# Text never reaches these, and checkpoints that are cut down to their text model lack them.
FOR_OTHER_MEDIA = ("model.vision_", "model.audio_", "model.embed_vision", "model.embed_audio", "model.multi_modal_")


def load(folder: Path, source: dict[str, str], layers: int, context: int) -> Any:
    config = hf.AutoConfig.from_pretrained(folder, **source)
    if layers:
        text = config.get_text_config()
        if layers < text.num_hidden_layers and getattr(text, "hidden_size_per_layer_input", 0):
            raise SystemExit("this model's layers have embeddings of their own, so none can be left out; drop -layers")
        text.num_hidden_layers = min(layers, text.num_hidden_layers)
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    model, report = hf.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **source
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(FOR_OTHER_MEDIA)):
        raise SystemExit(f"transformers finds no {missing[0]} in {folder}")
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):  # llmd fixes these from the context length
            module.inv_freq, _ = ROPE_INIT_FUNCTIONS[module.rope_type](module.config, seq_len=context)
            module.rope_type = "default"
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--text", help="is repeated to fill the tokens; without it they are random")
    for option in ("--tokens", "--context", "--layers"):
        parser.add_argument(option, type=int, default=0)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()

    folder = args.model if args.model.is_dir() else args.model.parent
    source = {"gguf_file": args.model.name} if args.model.suffix.lower() == ".gguf" else {}
    model = load(folder, source, args.layers, args.context)
    vocab = model.config.get_text_config().vocab_size
    encoded = hf.AutoTokenizer.from_pretrained(folder, **source).encode(args.text) if args.text else []
    known = [token for token in encoded if token < vocab] or torch.randint(vocab, (args.tokens,)).tolist()
    tokens = [known[i % len(known)] for i in range(args.tokens)]
    scored = torch.linspace(0, args.tokens - 1, SCORED).round().long().unique().tolist()

    with (args.out / "trace.f32").open("wb") as file:

        def save(values: Any) -> None:
            first = values[0] if isinstance(values, tuple) else values
            file.write(first.float().cpu().numpy().astype("<f4").tobytes())

        layers = model.get_decoder().layers
        layers[0].register_forward_pre_hook(lambda _, inputs: save(inputs))
        for layer in layers:
            mlp_norm = getattr(layer, "pre_feedforward_layernorm", None) or layer.post_attention_layernorm
            mlp_norm.register_forward_pre_hook(lambda _, inputs: save(inputs))
            layer.register_forward_hook(lambda _, __, outputs: save(outputs))
        ids = torch.tensor([tokens], device=model.device)
        save(model(ids, logits_to_keep=torch.tensor(scored), use_cache=False).logits)
    trace = {"layers": len(layers), "tokens": tokens, "scored": scored, "encoded": encoded}
    (args.out / "trace.json").write_text(json.dumps(trace) + "\n")


if __name__ == "__main__":
    main()
