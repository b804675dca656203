"""Judging a workload's results by the fp64 reference."""

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from hub_kernels.bench import WrongResult

# From the source, so that the build under test does not judge itself.
reference = runpy.run_path(str(Path(__file__).parents[1] / "torch-ext" / "hydra" / "_reference.py"))["attention"]

# Of a row's norm. Rounding the weights and the output to bf16 costs about 0.003; a lost tile of keys costs 0.02.
MAX_ROW_ERROR = 0.012
# In 8 bits, a row is off by about 0.035, and the worst of a million by up to 0.08.
MAX_ROUNDED_ROW_ERROR = 0.1
# Of the RMS norm of the rows around a row, or of its own if that is larger. A single row may cancel to almost nothing.
MAX_GRADIENT_ERROR = 0.03
NEIGHBOURS = 16  # on either side
QUERIES_PER_CHUNK = 1024


def output_judge(expected: Tensor, dtype: torch.dtype, limit: float = MAX_ROW_ERROR) -> Callable[[Tensor], float]:
    def error(output: Tensor) -> float:
        if output.shape != expected.shape or output.dtype != dtype:
            raise WrongResult(f"got {output.dtype} {list(output.shape)} for {dtype} {list(expected.shape)}")
        return within((output - expected).norm(dim=-1) / expected.norm(dim=-1), limit)

    return error


def gradient_judge(inputs: Sequence[Tensor], window: int | None) -> Callable[[Sequence[Tensor]], float]:
    """For causal self-attention's `(q, k, v, d_out)`. It judges the last KV head and its query heads."""
    group = inputs[0].shape[1] // inputs[1].shape[1]
    heads = group, 1, 1, group
    q, k, v, d_out = (x[:, -count:].detach().double().requires_grad_() for x, count in zip(inputs, heads, strict=True))
    expected = [torch.zeros_like(x) for x in (q, k, v)]
    for start in range(0, q.shape[2], QUERIES_PER_CHUNK):
        stop = start + QUERIES_PER_CHUNK
        out, _ = reference(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], sliding_window=window)
        for total, part in zip(expected, torch.autograd.grad(out, (q, k, v), d_out[:, :, start:stop]), strict=True):
            total += part

    def error(gradients: Sequence[Tensor]) -> float:
        errors = []
        for gradient, right in zip(gradients, expected, strict=True):
            size = right.norm(dim=-1)
            around = avg_pool1d(size.square(), 2 * NEIGHBOURS + 1, 1, NEIGHBOURS, count_include_pad=False).sqrt()
            off = (gradient[:, -right.shape[1] :] - right).norm(dim=-1)
            errors.append(within(off / size.maximum(around), MAX_GRADIENT_ERROR))
        return max(errors)

    return error


def within(errors: Tensor, limit: float) -> float:
    worst = errors.max().item()
    if not worst <= limit:
        raise WrongResult(f"a row is off by {worst:.2g} of its norm; the limit is {limit}")
    return worst
