"""natten's workloads and peers, for `hub-kernels bench`."""

import math
import runpy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from peers import Attention, Sizes, flex, heads_last
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hub_kernels.bench import Inputs, Workload, WrongResult
from hub_kernels.bench.workload import Clock, deterministically

# From the source, so that the build under test does not judge itself.
reference = runpy.run_path(str(Path(__file__).parents[1] / "torch-ext" / "natten" / "_reference.py"))

FULL_SDPA = "full SDPA"
# Of a token's norm, or of the RMS of those if that is larger. Rounding to bf16 costs about a third of its limit.
MAX_TOKEN_ERROR = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 2e-5}
REFERENCE_PAIRS = 2**27  # scores that the reference holds at once
DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    grid: Sizes
    heads: int
    head_dim: int
    window: int | Sizes
    stride: int | Sizes = 1
    dilation: int | Sizes = 1
    dtype: torch.dtype = torch.bfloat16
    clocks: tuple[Clock, ...] = ("device",)
    quick: bool = False
    spread: float = 1.0  # the standard deviation of the scores
    tasks: tuple[bool, ...] = (False, True)  # whether to train

    @property
    def geometry(self) -> list[Sizes]:
        """The window, stride and dilation of each axis."""
        return [(x,) * len(self.grid) if isinstance(x, int) else x for x in (self.window, self.stride, self.dilation)]


GPU_CASES = [
    Case("na-client-7", 1, (64, 64), 8, 64, 7, clocks=("device", "call"), quick=True),
    Case("na-client-13", 1, (64, 64), 8, 64, 13),
    Case("na-client-21", 1, (64, 64), 8, 64, 21),
    Case("na-client-33", 1, (64, 64), 8, 64, 33, quick=True),
    Case("na-backbone", 64, (56, 56), 4, 32, 7, quick=True),
    Case("na-hourglass", 8, (128, 128), 4, 64, 7),
    Case("na-dilated", 8, (128, 128), 4, 64, 7, dilation=4),
    Case("na-volume", 1, (16, 64, 64), 8, 64, (3, 5, 5)),
    Case("na-fp32", 1, (64, 64), 8, 64, 13, dtype=torch.float32),
    Case("na-fp16", 1, (64, 64), 8, 64, 21, dtype=torch.float16, tasks=(False,)),
    Case("na-huge-scores", 1, (64, 64), 8, 64, 21, spread=40.0, tasks=(False,)),
    Case("na-sequence", 1, (32768,), 1, 128, 2048, quick=True),
    Case("na-image", 1, (256, 256), 24, 128, 80, clocks=("call",)),
    Case("na-image-strided", 1, (256, 256), 24, 128, 80, 16, clocks=("call",)),
    Case("na-video", 1, (30, 48, 80), 24, 128, (18, 24, 24), clocks=("call",)),
    Case("na-video-strided", 1, (30, 48, 80), 24, 128, (18, 24, 24), (16, 8, 8), clocks=("call",)),
]
CPU_CASES = [
    Case("na-small", 1, (32, 32), 2, 32, 7, dtype=torch.float32, quick=True),
    Case("na-small-volume", 1, (6, 12, 12), 2, 32, (3, 5, 5), (1, 2, 2), (2, 1, 1), dtype=torch.float32),
]


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for case in GPU_CASES if on_gpu else CPU_CASES:
        if case.quick or suite == "full":
            peers = {FULL_SDPA: heads_last(scaled_dot_product_attention)}
            if on_gpu and suite == "full":
                window, stride, dilation = case.geometry
                peers["FlexAttention"] = flex(case.grid, window, stride, dilation, device)
            for train in case.tasks:
                yield workload(case, kernel, device, peers, train)
            if suite == "full" and case.head_dim == 128:  # the only rows that it changes
                twin = workload(case, kernel, device, {}, train=True)
                yield replace(twin, name=f"{twin.name}-deterministic", run=deterministically(twin.run))


def workload(
    case: Case, kernel: ModuleType, device: torch.device, peers: dict[str, Attention], train: bool = False
) -> Workload:
    """To train is to run forward and backward. The fourth input is then the output's gradient."""
    window, stride, dilation = case.geometry
    attend, shape = kernel.neighborhood_attention_generic, (case.batch, *case.grid, case.heads, case.head_dim)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, window, stride, dilation)

    def inputs(count: int) -> list[Inputs]:
        random = partial(torch.randn, shape, device=device, dtype=case.dtype)
        return [(random() * case.spread, *(random() for _ in range(2 + train))) for _ in range(count)]

    def task(attention: Attention) -> Callable[..., Any]:
        return partial(_train, attention) if train else attention

    sizes = ["x".join(map(str, each)) for each in (case.grid, window, stride, dilation)]
    return Workload(
        name=case.name + "-train" * train,
        shape=f"B={case.batch} grid={sizes[0]} H={case.heads} D={case.head_dim} window={sizes[1]} stride={sizes[2]} "
        f"dilation={sizes[3]} spread={case.spread:g} {DTYPE_NAMES[case.dtype]}",
        inputs=inputs,
        run=task(run),
        judge=partial(_judge, case),
        bytes=(8 if train else 4) * math.prod(shape) * case.dtype.itemsize,
        clocks=case.clocks[:1] if train else case.clocks,
        peers={name: task(peer) for name, peer in peers.items()},
        flops=(14 if train else 4) * math.prod(shape) * math.prod(window),
        unjudged=[FULL_SDPA],
    )


def _train(attention: Attention, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def _judge(case: Case, *inputs: Tensor) -> Callable[[Any], float]:
    """Judges every token of the first head of the first batch row, and of the last of the last."""
    picks = sorted({(0, 0), (case.batch - 1, case.heads - 1)})

    def pick(x: Tensor) -> Tensor:
        return torch.stack([x[batch, ..., head, :] for batch, head in picks]).flatten(1, -2)[:, :, None].double()

    expected, limit = _dense(case, *map(pick, inputs)), MAX_TOKEN_ERROR[case.dtype]

    def error(results: Any) -> float:
        worst = 0.0
        for got, wanted in zip([results] if isinstance(results, Tensor) else results, expected, strict=True):
            if got.shape != inputs[0].shape or got.dtype != case.dtype or not got.isfinite().all():
                raise WrongResult(f"got {got.dtype} {list(got.shape)}, which must be finite and like the inputs")
            norms = wanted.norm(dim=-1)
            scale = norms.clamp(min=norms.square().mean().sqrt())
            worst = max(worst, ((pick(got) - wanted).norm(dim=-1) / scale).max().item())
        if worst > limit:
            raise WrongResult(f"a token is off by {worst:.2g} of its norm; the limit is {limit}")
        return worst

    return error


def _dense(case: Case, q: Tensor, k: Tensor, v: Tensor, grad: Tensor | None = None) -> list[Tensor]:
    leaves = [x.requires_grad_(grad is not None) for x in (q, k, v)]
    tokens, outputs = q.shape[1], []
    for queries in torch.arange(tokens, device=q.device).split(max(REFERENCE_PAIRS // tokens, 1)):
        mask = reference["neighborhood_mask"](case.grid, *case.geometry, queries=queries)
        keys = mask.any(0).nonzero().flatten()
        out, _ = reference["masked_attention"](q[:, queries], k[:, keys], v[:, keys], mask[:, keys])
        if grad is not None:
            out.backward(grad[:, queries])
        outputs.append(out.detach())
    return [torch.cat(outputs, 1), *(x.grad for x in leaves if x.grad is not None)]
