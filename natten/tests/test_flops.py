"""What torch's counter of FLOPs says of the fused functions."""

import math
from pathlib import Path

import pytest
import torch
from cases import geometries
from common.loading import load_copy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import bind, random_inputs, reference
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("rank", [1, 2, 3])
@settings(max_examples=30)
@given(data=st.data())
def test_the_pairs_of_the_dense_mask_count(kernel, rank, data):
    grid, window = data.draw(geometries(rank, wrap=True))
    extras = data.draw(st.sampled_from([None, 5]))
    inputs = random_inputs("meta", grid, batch=3, heads=4, kv_heads=2, dim=16, v_dim=24, extras=extras)
    function = bind(kernel.neighborhood_attention_generic, **window)
    pairs = 3 * 4 * (int(reference.neighborhood_mask(grid, **window).sum()) + math.prod(grid) * (extras or 0))
    assert count(function, *inputs) == 2 * pairs * (16 + 24)
    out = function(*(x.requires_grad_() for x in inputs))
    assert count(out.sum().backward) == 2 * pairs * (3 * 16 + 2 * 24)


def test_new_queries_against_cached_keys(kernel):
    _, k, v = random_inputs("meta", (20, 4), heads=1)
    window = {"kernel_size": (5, 1), "stride": (2, 1), "dilation": (3, 1), "is_causal": (True, False)}
    for first in range(20):
        pairs = reference.neighborhood_mask((20, 4), **window)[4 * first :].sum()
        assert count(kernel.na2d, k[:, first:], k, v, **window) == 4 * 16 * pairs


def test_masks_and_sizes_are_not_read(kernel):
    inputs = random_inputs("meta", (4,), heads=1, extras=3)
    function = bind(
        kernel.na1d,
        7,
        key_padding_mask=torch.empty(1, 4, dtype=torch.bool, device="meta"),
        additional_padding_mask=torch.empty(1, 3, dtype=torch.bool, device="meta"),
        grid_sizes=torch.empty(1, 1, dtype=torch.int32, device="meta"),
    )
    assert count(function, *inputs) == 4 * 16 * 4 * (4 + 3)
    dilated = bind(kernel.na1d, 3, dilation=3, grid_sizes=torch.empty(1, 1, dtype=torch.int32, device="meta"))
    assert count(dilated, *inputs[:3]) == 4 * 16 * (2 + 1 + 1 + 2)


def test_both_passes_count_on_every_backend(kernel, device):
    q, k, v = random_inputs(device, (9,), heads=1)
    assert count(kernel.na1d, q, k, v, 3) == 9 * 3 * 4 * 16
    assert count(kernel.na1d(q.requires_grad_(), k, v, 3).sum().backward) == 9 * 3 * 10 * 16


def test_full_attention_counts_as_torchs_does(kernel):
    inputs = random_inputs("meta", (20,), batch=2, v_dim=8)
    with sdpa_kernel(SDPBackend.MATH):
        expected = count(torch.nn.functional.scaled_dot_product_attention, *(x.transpose(1, 2) for x in inputs))
    assert count(kernel.attention, *inputs) == expected


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 9), (9, 3), (4, 0), (0, 4)])
def test_causal_attention(kernel, queries, keys):
    q = torch.empty(1, queries, 1, 8, device="meta")
    k = torch.empty(1, keys, 1, 8, device="meta")
    assert count(kernel.attention, q, k, k, is_causal=True) == 4 * 8 * torch.ones(queries, keys).tril().sum()


def test_packed_sequences_count_with_their_lengths(kernel):
    lengths = torch.tensor([12, 0, 2], dtype=torch.int32)
    inputs = random_inputs("cpu", (14,), heads=1)
    assert count(kernel.attention, *inputs, seqlens_Q=lengths, seqlens_KV=lengths) == 4 * 16 * (12 * 12 + 2 * 2)


def test_packed_sequences_without_values_count_as_equally_long(kernel):
    lengths = torch.empty(3, dtype=torch.int32, device="meta")
    inputs = random_inputs("meta", (14,), heads=1)
    assert count(kernel.attention, *inputs, seqlens_Q=lengths, seqlens_KV=lengths) == 4 * 16 * (4 * 4 + 2 * 5 * 5)


def test_counters_that_are_older_than_the_operators(kernel, tmp_path):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_natten_counted")
    for counter in [FlopCounterMode(display=False) for _ in range(2)]:
        with counter:
            fresh.na1d(*random_inputs("meta", (9,), heads=1), 3)
        assert counter.get_total_flops() == 9 * 3 * 4 * 16


def test_counting_leaves_symbolic_sizes_free(kernel):
    counts = []

    def function(q, k, v):
        counts.append(count(kernel.na1d, q, k, v, 3, is_causal=True))
        assert not q.shape[1].node.expr.is_number
        return q + 1

    make_fx(function, tracing_mode="symbolic")(*random_inputs("cpu", (9,), heads=1))
    assert counts == [(1 + 2 + 7 * 3) * 4 * 16]
