import math

import pytest
import torch
from support import DTYPES, assert_same_bits, random_qkv, reference

pytestmark = pytest.mark.kernels_ci


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parts", [1, 2, 5, 19])
def test_parts_merge_into_the_whole(kernel, device, dtype, parts):
    q, k, v = random_qkv(device, batch=2, queries=3, keys=19 * 5, dim=24, dtype=dtype)
    sinks = torch.randn(4, device=device)
    states = [
        reference(q, keys, values, is_causal=False, sink_logits=None if i else sinks)
        for i, (keys, values) in enumerate(zip(k.chunk(parts, 2), v.chunk(parts, 2), strict=True))
    ]
    out, lse = kernel.merge_states([out.to(dtype) for out, _ in states], [lse.float() for _, lse in states])
    expected, expected_lse = reference(q, k, v, is_causal=False, sink_logits=sinks)
    assert out.dtype == dtype
    assert (out - expected).norm() <= max(torch.finfo(dtype).eps, 1e-6) * expected.norm()
    torch.testing.assert_close(lse, expected_lse.float())


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_state_changes_nothing(kernel, device, order):
    out, lse = torch.randn(2, 3, 5, 16, device=device).bfloat16(), torch.randn(2, 3, 5, device=device)
    merged = kernel.merge_states([out, out * math.nan][::order], [lse, lse - math.inf][::order])
    assert_same_bits(merged, (out, lse))


def test_only_empty_states(kernel, device):
    outputs, lses = torch.full((2, 3, 8), math.nan, device=device), torch.full((2, 3), -math.inf, device=device)
    assert_same_bits(kernel.merge_states(outputs, lses), (torch.zeros_like(outputs[0]), lses[0]))


@pytest.mark.parametrize("shape", [(8,), (5, 1030), (2, 3, 4, 12), (2, 2, 3, 2, 8), (0, 3, 4, 8)])
def test_any_shape_and_strides(kernel, device, shape):
    outputs = torch.randn(*shape, 3, device=device).movedim(-1, 0)
    lses = torch.randn(*shape[:-1], 3, device=device).movedim(-1, 0) + 1000
    before = outputs.clone(), lses.clone()
    out, lse = kernel.merge_states(outputs, lses)
    torch.testing.assert_close(out, (outputs * lses.double().softmax(0)[..., None]).sum(0).float())
    torch.testing.assert_close(lse, lses.logsumexp(0))
    assert out.is_contiguous() and lse.is_contiguous()
    assert_same_bits((outputs, lses), before)
