"""Compare the error of `precision="fp8"` with that of plain FP8 with a scale for each tensor. Needs `transformers`.

It prints errors against fp64 for a model's activations and for random inputs, and then the model's perplexity. On the
CPU, hydra rounds as its kernels do. Plain FP8 is always emulated, with exact sums.
"""

import argparse
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import _tool
import torch
from capture_activations import MANUAL, MODEL, capture
from judges import reference
from peers import Attention
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MAX_ERROR = 0.045
MAX_PERPLEXITY_RISE = 0.01
FP8 = torch.float8_e4m3fn
# Plain FP8 multiplies its weights by this before it rounds them, as FlashAttention-3 does.
WEIGHT_FACTOR = 256


def plain_fp8(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    def rounded(x: Tensor) -> Tensor:
        step = x.float().abs().max() / torch.finfo(FP8).max
        return (x / step).clamp(-448, 448).to(FP8).float().repeat_interleave(q.shape[1] // x.shape[1], 1) * step

    scores = rounded(q.float()) @ rounded(k.float()).mT * q.shape[-1] ** -0.5
    queries, keys = scores.shape[-2:]
    scores.masked_fill_(~scores.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries), -torch.inf)
    weights = scores.sub_(scores.amax(-1, keepdim=True)).exp_().mul_(WEIGHT_FACTOR)
    return (weights.to(FP8).float() @ rounded(v.float()) / weights.sum(-1, keepdim=True)).to(q.dtype)


def error_of(attention: Attention, qkv: list[Tensor]) -> float:
    exact, _ = reference(*qkv)
    return ((attention(*qkv) - exact).norm() / exact.norm()).item()


def random_inputs() -> Iterator[tuple[str, list[Tensor]]]:
    generator = torch.Generator().manual_seed(0)
    for keys in (4096, 262144):
        q, k, v, offset = (torch.randn(1, 4, rows, 128, generator=generator) for rows in (64, keys, keys, 1))
        yield f"Normal, {keys:,} keys", [q, k, v]
        yield f"With a common offset of 10 deviations, {keys:,} keys", [q, k + 10 * offset, v]


def perplexity(name: str, attention: Attention, ids: Tensor) -> float:
    """Only attention's inputs and its output are in bf16, so that the model's own rounding adds no noise."""

    def attend(module: Any, *qkv_and_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        return attention(*(x.bfloat16() for x in qkv_and_mask[:3])).transpose(1, 2).float(), None

    AttentionInterface.register("measured", attend)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="measured")
    model.to(ids.device)
    return torch.stack([model(text, labels=text, use_cache=False).loss for text in ids.split(1)]).mean().exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    parser.add_argument("--model", default=MODEL, help="one with full attention only")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--texts", type=int, default=8, help="for the perplexity")
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.model)(MANUAL, return_tensors="pt", verbose=False).input_ids[0]
    if arguments.tokens < 2 or not 1 <= arguments.texts <= len(ids) // arguments.tokens:
        parser.error(f"--tokens must be at least 2, --texts at least 1, and their product at most {len(ids)}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hydra = _tool.load(arguments.repo).hydra
    contenders: list[Attention] = [partial(hydra, precision="fp8"), plain_fp8]

    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    print('\n| Inputs | `precision="fp8"` | Plain FP8 |\n|---|--:|--:|')
    layers = capture(arguments.model, MANUAL, arguments.tokens, layers=None).values()
    errors = torch.tensor([[error_of(each, [x.to(device) for x in qkv]) for each in contenders] for qkv in layers])
    rows = {"The model's median layer": errors.median(0).values, "Its worst layer": errors.amax(0)}
    for name, qkv in random_inputs():
        rows[name] = torch.tensor([error_of(each, [x.to(device, torch.bfloat16) for x in qkv]) for each in contenders])
    for name, (ours, plain) in rows.items():
        print(f"| {name} | {ours:.1%} | {plain:.1%} |", flush=True)

    texts = ids.unfold(0, arguments.tokens, len(ids) // arguments.texts)[: arguments.texts].to(device)
    exact, *found = (perplexity(arguments.model, each, texts) for each in (hydra, *contenders))
    print(f"| Perplexity, {exact:.3f} in 16 bits | {' | '.join(f'{x:.3f} ({x / exact - 1:+.2%})' for x in found)} |")
    if not (all(ours <= MAX_ERROR for ours, _ in rows.values()) and found[0] <= exact * (1 + MAX_PERPLEXITY_RISE)):
        sys.exit(f"error: an error is above {MAX_ERROR:.1%}, or the perplexity rose by over {MAX_PERPLEXITY_RISE:.0%}")


if __name__ == "__main__":
    main()
