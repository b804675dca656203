"""natten's workloads, for `hub-kernels bench`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from inspect import signature
from types import ModuleType
from typing import Any, get_args

import torch
import unfused
from cases import BACKBONE, CPU_CASES, GPU_CASES, SMALL, Case, Option
from judges import Sample, dense
from peers import FLEX, FULL_SDPA, UNFUSED, Attention, flex, heads_last, two_ops
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hub_kernels.bench import Inputs, Workload, deterministically
from hub_kernels.bench.sweeps import with_gradients


def workloads(kernel: ModuleType, device: torch.device, suite: str) -> Iterator[Workload]:
    on_gpu, full = device.type == "cuda", suite == "full"
    cases, base = (GPU_CASES, BACKBONE) if on_gpu else (CPU_CASES, SMALL)
    legacy = full and hasattr(kernel.functional, "na2d_qk")  # The build under test may be an older one.
    if legacy:
        cases = cases + [replace(base, name=f"{base.name}-{x}", option=x, peers=()) for x in get_args(Option)]
    takes_precision = "precision" in signature(kernel.na2d).parameters
    rounds = takes_precision and (not on_gpu or torch.cuda.get_device_capability(device) == (9, 0))
    for case in cases:
        if (case.quick or full) and (rounds or not case.precision):
            window, stride, dilation = case.geometry
            peers = {FULL_SDPA: heads_last(scaled_dot_product_attention)} if FULL_SDPA in case.peers else {}
            if FLEX in case.peers and on_gpu and full:
                peers[FLEX] = flex(case.grid, window, stride, dilation, device)
            if UNFUSED in case.peers and legacy:
                peers[UNFUSED] = two_ops(kernel, window, dilation)
            for train in case.tasks:
                yield workload(case, kernel, device, peers, train)
            # Determinism changes the bias's gradient and the Hopper backward pass. These rows stand for both.
            if full and True in case.tasks and not case.extras and (case.head_dim == 128 or case.option == "rpb"):
                twin = workload(case, kernel, device, {}, train=True)
                yield replace(twin, name=f"{twin.name}-deterministic", run=deterministically(twin.run))
    if legacy:
        yield from unfused.workloads(base, kernel, device)


def workload(
    case: Case, kernel: ModuleType, device: torch.device, peers: dict[str, Attention], train: bool = False
) -> Workload:
    """The inputs are q, k and v, then the additional ones or the bias table, and in training the output's gradient."""
    window, stride, dilation = case.geometry
    attend, rows = kernel.neighborhood_attention_generic, (case.batch, *case.grid, case.heads)
    v_dim, biased, circular = case.v_dim or case.head_dim, case.option == "rpb", case.option == "circular"
    padding = _padding(case, device) if case.option == "padded" else None

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, window, stride, dilation)

    def rounded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, window, stride, dilation, precision=case.precision)

    def with_option(q: Tensor, k: Tensor, v: Tensor, rpb: Tensor | None = None) -> Tensor:
        return attend(q, k, v, window, stride, dilation, rpb=rpb, key_padding_mask=padding, circular=circular)

    def with_text(q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor) -> Tensor:
        return attend(q, k, v, window, stride, dilation, additional_keys=text_k, additional_values=text_v)

    def tokens(dim: int) -> Tensor:
        if case.channels_first:
            return random(case.batch, case.heads, dim, *case.grid).movedim((1, 2), (-2, -1))
        return random(*rows, dim)

    def make_set() -> Inputs:
        qkv = tokens(case.head_dim) * case.spread, tokens(case.head_dim), tokens(v_dim)
        text = [random(case.batch, case.extras, case.heads, dim) for dim in (case.head_dim, v_dim) if case.extras]
        return *qkv, *text, *([random(case.table)] if biased else []), *([tokens(v_dim)] if train else [])

    def judge(*inputs: Tensor) -> Callable[[Any], float]:
        sample = Sample(inputs[0], -2, biased)
        operands, ignored = list(map(sample, inputs)), None if padding is None else padding[sample.rows]
        grad = operands.pop() if train else None
        return sample.judge(dense(operands, grad, case.geometry, ignored, circular), rounded=bool(case.precision))

    def task(attention: Callable[..., Tensor]) -> Callable[..., Any]:
        return partial(with_gradients, attention) if train else attention

    random, elements = partial(torch.randn, device=device, dtype=case.dtype), math.prod(rows) * (case.head_dim + v_dim)
    return Workload(
        name=case.name + "-train" * train,
        shape=case.description,
        inputs=lambda count: [make_set() for _ in range(count)],
        run=task(with_text if case.extras else with_option if case.option else rounded if case.precision else plain),
        judge=judge,
        bytes=(4 if train else 2) * elements * case.dtype.itemsize,
        clocks=case.clocks[:1] if train else case.clocks,
        peers={name: task(peer) for name, peer in peers.items()},
        flops=(7 if train else 2) * elements * (math.prod(window) + case.extras),
        unjudged=[FULL_SDPA],
    )


def _padding(case: Case, device: torch.device) -> Tensor:
    """A batch of images of different sizes: each fills from half to all of every axis."""
    generator, padding = torch.Generator().manual_seed(0), torch.ones(case.batch, *case.grid, dtype=torch.bool)
    for image in padding:
        ends = (int(torch.randint(length // 2, length + 1, (), generator=generator)) for length in case.grid)
        image[tuple(map(slice, ends))] = False
    return padding.to(device)
