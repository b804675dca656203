"""The workloads of `flash_attn_func` on one long prompt, in 16 bits and with `precision="fp8"`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from inspect import signature
from types import ModuleType
from typing import Any

import torch
from judges import MAX_ROUNDED_ROW_ERROR, MAX_ROW_ERROR, gradient_judge, output_judge, reference
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hub_kernels.bench import Inputs, Workload

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    causal: bool
    train: bool = False
    precision: str | None = None
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128


GPU_CASES = [
    # These have the sizes of `prefill` and `prefill-train`, but the tokens come first, and FlashAttention-3 is a peer.
    Case("prefill-dim128", 8192, causal=True),
    Case("prefill-dim128-train", 8192, causal=True, train=True),
    Case("prefill-full", 16384, causal=False),
    Case("prefill-dim128-8bit", 8192, causal=True, precision="fp8"),
    Case("prefill-full-8bit", 16384, causal=False, precision="fp8"),
    Case("prefill-dim64-8bit", 8192, causal=True, precision="fp8", head_dim=64),
]
CPU_CASES = [Case("prefill-small-8bit", 256, causal=False, precision="fp8", heads=8, kv_heads=2, head_dim=64)]


def workloads(kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    takes_precision = "precision" in signature(kernel.flash_attn_func).parameters
    rounds = takes_precision and (not on_gpu or torch.cuda.get_device_capability(device) == (9, 0))
    for case in GPU_CASES if on_gpu else CPU_CASES:
        if rounds or not case.precision:
            yield workload(case, kernel, device)


def workload(case: Case, kernel: ModuleType, device: torch.device) -> Workload:
    """The peers stay in 16 bits."""
    options = {"precision": case.precision} if case.precision else {}

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernel.flash_attn_func(q, k, v, causal=case.causal, **options)

    def sdpa(*qkv: Tensor) -> Tensor:
        q, k, v = map(_flip, qkv)
        return _flip(scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=True))

    def flash3(*qkv: Tensor) -> Tensor:
        from flash_attn_interface import flash_attn_func

        return flash_attn_func(*qkv, causal=case.causal)

    def task(function: Callable[..., Tensor]) -> Callable[..., Any]:
        if case.train:
            return lambda q, k, v, d_out: torch.autograd.grad(function(q, k, v), (q, k, v), d_out)
        return function

    def make_set() -> Inputs:
        counts = case.heads, case.kv_heads, case.kv_heads, *[case.heads] * case.train
        shapes = [(1, case.tokens, heads, case.head_dim) for heads in counts]
        return tuple(torch.randn(shape, device=device, dtype=DTYPE, requires_grad=case.train) for shape in shapes)

    def judge(*given: Tensor) -> Callable[[Any], float]:
        flipped = list(map(_flip, given))
        if case.train:
            error = gradient_judge(flipped, window=None)
            return lambda gradients: error(list(map(_flip, gradients)))
        limit = MAX_ROUNDED_ROW_ERROR if case.precision else MAX_ROW_ERROR
        return output_judge(_flip(reference(*flipped, is_causal=case.causal)[0]), DTYPE, limit)

    peers: dict[str, Callable[..., Tensor]] = {"SDPA": sdpa}
    if device.type == "cuda" and find_spec("flash_attn_interface"):
        peers["FlashAttention-3"] = flash3
    pairs = case.tokens * (case.tokens + 1) // 2 if case.causal else case.tokens**2
    return Workload(
        name=case.name,
        shape=f"H={case.heads} Hkv={case.kv_heads} T={case.tokens} D={case.head_dim} causal={case.causal} bf16",
        inputs=lambda count: [make_set() for _ in range(count)],
        run=task(ours),
        judge=judge,
        bytes=2 * (case.heads + case.kv_heads) * case.tokens * case.head_dim * DTYPE.itemsize,
        clocks=("call",),
        peers={name: task(peer) for name, peer in peers.items()},
        flops=(14 if case.train else 4) * case.heads * pairs * case.head_dim,
    )


def _flip(x: Tensor) -> Tensor:
    return x.transpose(1, 2)
