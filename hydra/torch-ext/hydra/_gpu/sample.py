"""The problem on which `_common.trust` compares two kernel families."""

from __future__ import annotations

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from .._call.arguments import NO_EXTRAS, Extras, Options, Outcome, lse_shape
from .._call.checks import FP8
from .._common import runtime
from .._common.gpu import Gpu
from .layouts import backward_call, cache_size_of, forward_call, place_forward

# With these, there are whole, masked and partial tiles, and the head dim has two pieces.
TOKENS = 700
HEAD_DIM = 96
OPTIONS = Options(softmax_scale=0.1, window_left=500, window_right=0, return_lse=True, train=True)
# With so few, each block gets many work items.
MULTIPROCESSORS = 3
# With these, a paged batch has both kinds of item.
PAGE_SIZE = 16
PAGES = 40
CHUNK = 100
PAGED_OPTIONS = Options(softmax_scale=0.1, window_right=0, tokens_first=True)


def sample(specialised: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return each result of both passes, from the first family and from the second."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v, grad_out = (
        torch.randn(1, heads, TOKENS, HEAD_DIM, generator=generator, dtype=torch.bfloat16, device=device)
        for heads in (4, 2, 2, 4)
    )
    stream = runtime.current_stream(q.get_device())
    small_gpu = runtime.describe(device)._replace(multiprocessors=MULTIPROCESSORS)

    def blank_results() -> tuple[Tensor, Tensor, Tensor]:
        lse = q.new_zeros(lse_shape(q, OPTIONS), dtype=torch.float32)
        return torch.zeros_like(q), lse, lse.new_zeros(*lse.shape, 2)

    call = forward_call(q, k, v, NO_EXTRAS, OPTIONS)._replace(gpu=small_gpu)
    call, extent = place_forward(call, q, k, v, cache_size_of(k, NO_EXTRAS, OPTIONS))
    expected = blank_results()
    portable.prepare_forward(call, extent)[0].run(q, k, v, NO_EXTRAS, *expected, stream)
    results = blank_results()
    specialised.accept_forward(call, extent).run(q, k, v, NO_EXTRAS, *results, stream)

    out, _, stats = expected
    outcome = Outcome(out=out, stats=stats, grad_out=grad_out, grad_lse=None)
    backward = backward_call(q, k, v, NO_EXTRAS, OPTIONS, outcome)._replace(gpu=small_gpu)
    expected_grads = portable.prepare_backward(backward).run(q, k, v, NO_EXTRAS, outcome, stream)
    pairs = list(zip(results, expected))
    for accept in (specialised.accept_fused, specialised.accept_sweeps):
        grads = accept(backward, members=1).run(q, k, v, NO_EXTRAS, outcome, stream)
        pairs += [pair for pair in zip(grads, expected_grads) if pair[0] is not None]
    for dtype in (torch.bfloat16, FP8):
        pairs.append(_paged(specialised, portable, small_gpu, q, k.to(dtype), v.to(dtype)))
    return pairs


def eight_bit_sample(eight_bit: ModuleType, portable: ModuleType, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Return the output in 8 bits and in 16. One key is large enough to make its tile irregular."""
    generator = torch.Generator(device).manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, TOKENS, 128, generator=generator, dtype=torch.bfloat16, device=device)
    k[:, :, TOKENS // 2] *= 4
    options = OPTIONS._replace(return_lse=False, train=False)
    call = forward_call(q, k, v, NO_EXTRAS, options)
    call = call._replace(gpu=call.gpu._replace(multiprocessors=MULTIPROCESSORS))
    call, extent = place_forward(call, q, k, v, cache_size_of(k, NO_EXTRAS, options))
    outputs = torch.zeros_like(q), torch.zeros_like(q)
    for accepted, out in zip(
        (eight_bit.accept_forward(call, extent), portable.prepare_forward(call, extent)[0]), outputs
    ):
        accepted.run(q, k, v, NO_EXTRAS, out, None, None, runtime.current_stream(q.get_device()))
    return [outputs]


def _paged(
    specialised: ModuleType, portable: ModuleType, gpu: Gpu, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Return both families' outputs for a decoding request and a chunk, which read the same pages in reverse."""
    q = q[0].transpose(0, 1)[: CHUNK + 1]
    k, v = (x[0].transpose(0, 1)[: PAGES * PAGE_SIZE].unflatten(0, (PAGES, PAGE_SIZE)) for x in (k, v))
    integers = partial(torch.tensor, dtype=torch.int32, device=q.device)
    extras = Extras(
        kv_lengths=integers([PAGES * PAGE_SIZE - 3, PAGES * PAGE_SIZE // 2]),
        block_table=integers([list(reversed(range(PAGES)))] * 2),
        cu_seqlens_q=integers([0, 1, CHUNK + 1]),
    )
    call = forward_call(q, k, v, extras, PAGED_OPTIONS)._replace(gpu=gpu)
    call, extent = place_forward(call, q, k, v, cache_size_of(k, extras, PAGED_OPTIONS))
    outputs = q.new_zeros(q.shape), q.new_zeros(q.shape)
    for prepare, out in zip((specialised.accept_listed, portable.prepare_listed), outputs):
        prepare(call, extent).run(q, k, v, extras, out, None, None, runtime.current_stream(q.get_device()))
    return outputs
