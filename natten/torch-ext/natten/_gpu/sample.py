"""The problems on which `_common.trust` compares the Gluon kernel families with the portable one."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from .._call.arguments import STATS, Axis, Inputs, Outcome, Spec
from .._common import runtime
from .problem import Call

# With these, there are whole, masked and partial boxes.
GRID = 37, 42
LARGE = Axis(window=32, stride=16, dilation=1, causal=False), Axis(window=31, stride=1, dilation=1, causal=False)
SMALL = (Axis(window=7, stride=1, dilation=1, causal=False),) * 2
# With so few, each block gets many work items.
MULTIPROCESSORS = 3

Pairs = list[tuple[Tensor, Tensor]]


def sample(hopper: ModuleType, strips: ModuleType, portable: ModuleType, device: torch.device) -> Pairs:
    """Return each result of both passes, from a Gluon family and from the portable one."""
    return _compare(hopper, portable, LARGE, 128, device) + _compare(strips, portable, SMALL, 32, device)


def eight_bit_sample(eight_bit: ModuleType, portable: ModuleType, device: torch.device) -> Pairs:
    """Return the output in 8 bits and in 16. The additional keys end within a tile, which makes it irregular."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, *GRID, 2, 128, generator=generator, dtype=torch.bfloat16, device=device)
    inputs = Inputs(q, k, v, extra_k=k[:, 0], extra_v=v[:, 1])
    small_gpu = runtime.describe(device)._replace(multiprocessors=MULTIPROCESSORS)
    call = Call(Spec(LARGE, scale=0.1), small_gpu, inputs, tf32=False)
    outputs = torch.zeros_like(q), torch.zeros_like(q)
    for accept, out in zip((eight_bit.accept_forward, portable.prepare_forward), outputs):
        accept(call).run(inputs, out, None, None, runtime.current_stream(q.get_device()))
    return [outputs]


def _compare(
    specialised: ModuleType, portable: ModuleType, axes: tuple[Axis, ...], dim: int, device: torch.device
) -> Pairs:
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, grad_out = torch.randn(4, 1, *GRID, 2, dim, generator=generator, dtype=torch.bfloat16, device=device)
    inputs = Inputs(q, k, v)
    stream = runtime.current_stream(q.get_device())
    small_gpu = runtime.describe(device)._replace(multiprocessors=MULTIPROCESSORS)
    call = Call(Spec(axes, scale=0.1), small_gpu, inputs, tf32=False, want_lse=True, train=True)

    def blank_results() -> tuple[Tensor, Tensor, Tensor]:
        lse = q.new_zeros(q.shape[:-1], dtype=torch.float32)
        return torch.zeros_like(q), lse, lse.new_zeros(*lse.shape, STATS)

    expected = blank_results()
    portable.prepare_forward(call).run(inputs, *expected, stream)
    results = blank_results()
    specialised.accept_forward(call).run(inputs, *results, stream)

    out, _, stats = expected
    outcome = Outcome(out=out, stats=stats, grad_out=grad_out, grad_lse=None)
    call = call._replace(outcome=outcome)
    expected_grads = portable.prepare_backward(call).run(inputs, outcome, stream)
    grads = specialised.accept_backward(call).run(inputs, outcome, stream)
    return list(zip((*results, *grads), (*expected, *expected_grads)))
