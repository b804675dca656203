"""Workloads of the unfused ops, beside the floor for their bytes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from cases import Case
from judges import Sample, reference
from torch import Tensor

from hub_kernels.bench import Inputs, Workload
from hub_kernels.bench.sweeps import with_gradients


def workloads(case: Case, kernel: ModuleType, device: torch.device) -> Iterator[Workload]:
    window, _, dilation = case.geometry
    tokens, weights = ((case.batch, case.heads, *case.grid, last) for last in (case.head_dim, math.prod(window)))
    qk, av = (getattr(kernel.functional, f"na{len(case.grid)}d_{name}") for name in ("qk", "av"))

    def scores(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda q, k, rpb=None: function(q, k, window, dilation, rpb=rpb)

    def sums(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda attn, v: function(attn, v, window, dilation)

    for name, ours, exact, shapes in (
        ("qk", scores(qk), scores(reference.window_scores), [tokens, tokens, weights]),
        ("qk-rpb", scores(qk), scores(reference.window_scores), [tokens, tokens, case.table, weights]),
        ("av", sums(av), sums(reference.window_sums), [weights, tokens, tokens]),
    ):
        for train in case.tasks:
            yield _workload(case, f"{case.name}-{name}", ours, exact, shapes, device, train)


def _workload(
    case: Case,
    name: str,
    ours: Callable[..., Any],
    exact: Callable[..., Any],
    shapes: list[tuple[int, ...]],
    device: torch.device,
    train: bool,
) -> Workload:
    """`shapes` are the operands' and the result's. A set of inputs is the tensors, and the floor's two buffers."""
    *operands, result = (math.prod(shape) * case.dtype.itemsize for shape in shapes)
    # The backward pass reads the operands again and the result's gradient, and writes the operands' gradients.
    moved = 3 * sum(operands) + 2 * result if train else sum(operands) + result
    if train:
        ours, exact = partial(with_gradients, ours), partial(with_gradients, exact)

    def make_set() -> Inputs:
        tensors = [torch.randn(shape, device=device, dtype=case.dtype) for shape in (shapes if train else shapes[:-1])]
        return tensors, *(torch.empty(moved // 8, device=device, dtype=torch.int32).random_() for _ in range(2))

    def judge(tensors: list[Tensor], *_: Tensor) -> Callable[[Any], float]:
        sample = Sample(tensors[0], 1, case.table in shapes)
        expected = exact(*map(sample, tensors))
        return sample.judge(expected if train else [expected])

    return Workload(
        name=name + "-train" * train,
        shape=case.description,
        inputs=lambda count: [make_set() for _ in range(count)],
        run=lambda tensors, *_: ours(*tensors),
        judge=judge,
        bytes=moved,
        floor=lambda _, source, target: torch.add(source, 1, out=target),
    )
