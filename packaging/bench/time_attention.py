"""Prints the TFLOP/s of torch's causal attention over 8,192 tokens with Llama-3.1-8B's heads, as JSON.

time_attention.py RUNS
"""

import json
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

TOKENS, HEADS, KV_HEADS, HEAD_SIZE = 8192, 32, 8, 128
OPERATIONS = 4 * HEADS * HEAD_SIZE * TOKENS * (TOKENS + 1) / 2
# As many as our own benchmark runs in a tenth of a second, so that both meet the same clocks.
CALLS = 96
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def rate(operands: list[torch.Tensor]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(CALLS):
        scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    end.record()
    end.synchronize()
    return float(CALLS * OPERATIONS / start.elapsed_time(end) / 1e9)


def main() -> None:
    operands = [torch.randn(1, n, TOKENS, HEAD_SIZE, device="cuda", dtype=torch.bfloat16) for n in (HEADS, KV_HEADS, KV_HEADS)]
    samples = {}
    for name, backend in BACKENDS.items():
        with sdpa_kernel(backend):
            samples[name] = [rate(operands) for _ in range(1 + int(sys.argv[1]))][1:]
    print(json.dumps({"version": f"torch {torch.__version__} (cuDNN {torch.backends.cudnn.version()})", "samples": samples}))


if __name__ == "__main__":
    main()
