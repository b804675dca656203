"""Tokens per second of a model shaped like Llama 3 8B, with random weights, decoding under a CUDA graph.

Only the attention and the cache's update differ between contenders. SDPA is given exactly the valid keys and no mask,
so its graph serves this one length, where hydra's serves any.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import _tool
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from hub_kernels.bench import clocks
from hub_kernels.bench.machine import card

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 32, 4096, 14336, 32, 8, 128, 128256
MAX_LOGIT_ERROR = 0.1  # of their norm, after 32 layers in bf16 and, at worst, a new token in FP8

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's number and its new q, k and v, each `[B, 1, heads, D]`, to the output."""


def random(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(std=std)


class Model:
    def __init__(self) -> None:
        shapes = ((HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)
        self.layers = [[random(*shape, std=0.5 * shape[1] ** -0.5) for shape in shapes] for _ in range(LAYERS)]
        self.embedding, self.head = random(VOCABULARY, WIDTH), random(VOCABULARY, WIDTH, std=WIDTH**-0.5)
        self.gain = torch.ones_like(self.head[0])

    def logits(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embedding[tokens]
        for number, (qkv, out, up, down) in enumerate(self.layers):
            heads = linear(rms_norm(x, (WIDTH,), self.gain), qkv).unflatten(-1, (-1, HEAD_DIM))
            x = x + linear(attend(number, *heads.split([HEADS, KV_HEADS, KV_HEADS], 2)).flatten(2), out)
            gate, value = linear(rms_norm(x, (WIDTH,), self.gain), up).chunk(2, -1)
            x = x + linear(silu(gate) * value, down)
        return linear(rms_norm(x, (WIDTH,), self.gain), self.head)


def contenders(with_kvcache: Callable[..., Tensor], batch: int, context: int) -> dict[str, Attend]:
    """The new token is the context's last."""
    quantised = [random(2, batch, KV_HEADS, context, HEAD_DIM).to(torch.float8_e4m3fn) for _ in range(LAYERS)]
    caches = [cache.bfloat16() for cache in quantised]
    lengths = torch.full((batch,), context - 1, dtype=torch.int32, device="cuda")
    frequencies = 500000 ** -torch.linspace(0, 1, HEAD_DIM // 2 + 1, device="cuda")[:-1]
    angles = torch.arange(context, device="cuda")[:, None] * frequencies
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    full_cos, signed_sin = cos[-1].repeat(2), torch.cat([-sin[-1], sin[-1]])

    def hydra(held: list[Tensor]) -> Attend:
        return lambda layer, q, k, v: with_kvcache(
            q, *held[layer].transpose(2, 3), k, v, cos, sin, lengths, causal=True, rotary_interleaved=False
        )

    def sdpa(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = (torch.addcmul(x * full_cos, x.roll(HEAD_DIM // 2, -1), signed_sin) for x in (q, k))
        keys, values = caches[layer]
        keys[:, :, -1], values[:, :, -1] = k[:, 0], v[:, 0]
        return scaled_dot_product_attention(q.transpose(1, 2), keys, values, enable_gqa=True).transpose(1, 2)

    return {
        "cuDNN SDPA": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa),
        "Flash SDPA": sdpa_kernel(SDPBackend.FLASH_ATTENTION)(sdpa),
        "hydra": hydra(caches),
        "hydra, FP8 cache": hydra(quantised),
    }


def measure(model: Model, attends: dict[str, Attend], batch: int) -> dict[str, float]:
    tokens, samplers, expected = torch.randint(VOCABULARY, (batch, 1), device="cuda"), {}, None
    for name, attend in attends.items():
        samplers[name], logits = clocks.device_sampler(model.logits, [(tokens, attend)])
        expected = logits.float() if expected is None else expected
        if not (logits - expected).norm() <= MAX_LOGIT_ERROR * expected.norm():
            sys.exit(f"error: the logits with {name} differ from SDPA's")
    return {name: batch * 1e6 / us for name, us in clocks.medians(samplers, clocks.CALL_ROUNDS).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8192, 131072], metavar="TOKENS")
    arguments = parser.parse_args()
    if min(arguments.batch, *arguments.contexts) < 1:
        parser.error("--batch and --contexts must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU, with 16 GB and 0.2 MB for each token of context")
    kernel, model = _tool.load(arguments.repo), Model()
    print(f"{card(torch.device('cuda'))}, batch {arguments.batch}, tokens per second")
    for context in arguments.contexts:
        rates = measure(model, contenders(kernel.flash_attn_with_kvcache, arguments.batch, context), arguments.batch)
        print(f"{context} tokens of context: " + "; ".join(f"{name} {rate:.1f}" for name, rate in rates.items()))


if __name__ == "__main__":
    main()
