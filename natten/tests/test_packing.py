"""Packed batches as servers pass them: with maxima that are too small, and offsets in buffers that are too long."""

import pytest
import torch
from support import assert_same_bits, bind, random_inputs, with_gradients

OVERLAPPING = [[-5, 9, 4, 2**31 - 1], [70, 0, 3, -(2**31)], [0, 20, 40, 10, 30]]


def attend(kernel, inputs, q_offsets, k_offsets, longest=40):
    q_offsets, k_offsets = (torch.tensor(x, dtype=torch.int32, device=inputs[0].device) for x in (q_offsets, k_offsets))
    function = bind(
        kernel.attention,
        cumulative_seqlen_Q=q_offsets,
        cumulative_seqlen_KV=k_offsets,
        max_seqlen_Q=longest,
        max_seqlen_KV=longest,
        is_causal=True,
    )
    return with_gradients(function, inputs)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("tail", [[0, 0], [200, 150, -1]])
def test_the_batch_ends_where_its_offsets_fall(kernel, device, tail):
    inputs, offsets = random_inputs(device, (210,), heads=1), [0, 120, 200]
    results = attend(kernel, inputs, offsets + tail, offsets + tail, longest=16)
    assert_same_bits(results, attend(kernel, inputs, offsets, offsets, longest=120))
    assert not any(x[:, 200:].any() for x in results)


@pytest.mark.parametrize("offsets", OVERLAPPING)
def test_the_cpu_refuses_offsets_that_rise_again(kernel, offsets):
    inputs, rising = random_inputs("cpu", (40,)), list(range(len(offsets)))
    with pytest.raises(ValueError, match=r"^cumulative_seqlen_Q must not rise"):
        attend(kernel, inputs, offsets, rising)
    with pytest.raises(ValueError, match=r"^cumulative_seqlen_KV must not rise"):
        attend(kernel, inputs, rising, offsets)


@pytest.mark.parametrize("offsets", OVERLAPPING)
def test_offsets_that_rise_again_give_nan(kernel, triton_device, offsets):
    inputs, rising = random_inputs(triton_device, (40,), heads=1), list(range(len(offsets)))
    for pair in ((offsets, rising), (rising, offsets)):
        assert all(x.isnan().all() for x in attend(kernel, inputs, *pair))
