"""Causal prefill with each option that changes the scores, beside SDPA doing the same."""

from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

import torch
from judges import output_judge, reference
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hub_kernels.bench import Inputs, Workload

DTYPE = torch.bfloat16
OPTIONS = "alibi", "dropout", "chunks", "mask", "bias", "blocks"
DROPOUT_P = 0.1
# Dropout is judged on this many first queries, for which one call with the identity as values shows what was dropped.
DROPOUT_QUERIES = 128


def workloads(kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    heads, kv_heads, tokens, head_dim = (32, 8, 8192, 128) if on_gpu else (4, 2, 256, 64)
    for option in OPTIONS:
        yield workload(kernel, device, option, (1, heads, tokens, head_dim), kv_heads)


def workload(kernel: ModuleType, device: torch.device, option: str, shape: tuple[int, ...], kv_heads: int) -> Workload:
    """The heads share the mask, the bias and the blocks, which are a mask too. The other three options are causal."""
    batch, heads, tokens, head_dim = shape
    chunk = tokens // 4
    block = tokens // 8

    @cache
    def keywords() -> dict[str, Any]:
        if option == "alibi":
            return {"alibi_slopes": 2 ** (-8 / heads * torch.arange(1, heads + 1, device=device))}
        if option == "dropout":
            return {"dropout_p": DROPOUT_P}
        if option == "chunks":
            return {"attention_chunk": chunk}
        if option == "blocks":
            index = torch.arange(tokens, device=device) // block
            return {"attn_mask": index[:, None] == index, "is_causal": False}
        noise = torch.randn(tokens, tokens, device=device, dtype=DTYPE)
        return {"attn_mask": noise > 0 if option == "mask" else noise, "is_causal": False}

    @cache
    def sdpa_keywords() -> dict[str, Any]:
        """SDPA needs a mask for chunks, and for ALiBi a bias for each head."""
        if option not in ("alibi", "chunks"):
            return {"is_causal": True} | keywords()
        key = torch.arange(tokens, device=device)
        query = key[:, None]
        if option == "chunks":
            return {"attn_mask": (key <= query) & (key // chunk == query // chunk)}
        bias = [(slope * (key - query)).to(DTYPE) for slope in keywords()["alibi_slopes"]]
        return {"attn_mask": torch.stack(bias).masked_fill_(key > query, -torch.inf)[None]}

    def inputs(count: int) -> list[Inputs]:
        shapes = [(batch, each, tokens, head_dim) for each in (heads, kv_heads, kv_heads)]
        return [tuple(torch.randn(size, device=device, dtype=DTYPE) for size in shapes) for _ in range(count)]

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if option == "dropout":  # Every call must drop the same weights, for the judge to know them.
            (torch.cuda if q.is_cuda else torch).manual_seed(0)
        return kernel.hydra(q, k, v, **keywords())

    def judge(*qkv: Tensor) -> Callable[[Tensor], float]:
        if option != "dropout":
            return output_judge(reference(*qkv, **keywords())[0], DTYPE)
        q, k, v = (x[:, :, :DROPOUT_QUERIES] for x in qkv)
        identity = torch.eye(DROPOUT_QUERIES, device=device, dtype=DTYPE).expand(batch, kv_heads, -1, -1)
        factors = (run(q * 0, k, identity) != 0) / (1 - DROPOUT_P)
        # The first queries may lose all their weights, and a row of zeros has no relative error.
        later = slice(DROPOUT_QUERIES // 4, DROPOUT_QUERIES)
        error = output_judge(reference(q, k, v, dropout_factors=factors)[0][:, :, later], DTYPE)
        return lambda output: error(output[:, :, later])

    pairs = {"chunks": tokens * (chunk + 1) // 2, "mask": tokens**2, "bias": tokens**2, "blocks": tokens * block}.get(
        option, tokens * (tokens + 1) // 2
    )
    return Workload(
        name=f"prefill-{option}",
        shape=f"B={batch} H={heads} Hkv={kv_heads} T={tokens} D={head_dim} bf16",
        inputs=inputs,
        run=run,
        judge=judge,
        bytes=2 * batch * (heads + kv_heads) * tokens * head_dim * DTYPE.itemsize,
        clocks=("call",),
        peers={
            "default SDPA": lambda q, k, v: scaled_dot_product_attention(q, k, v, enable_gqa=True, **sdpa_keywords())
        },
        unjudged=["default SDPA"] if option == "dropout" else [],
        flops=4 * batch * heads * pairs * head_dim,
    )
