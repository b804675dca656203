"""`attention` and `merge_attentions`."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from support import DTYPES, assert_right, assert_same_bits, bind, random_inputs, reference, with_gradients


def cross_inputs(device, queries, keys, dtype=torch.float16, **shape):
    q, _, _ = random_inputs(device, (queries,), dtype=dtype, **shape)
    _, k, v = random_inputs(device, (keys,), dtype=dtype, **shape)
    return [q, k, v]


def block(queries, keys, causal):
    mask = torch.ones(queries, keys, dtype=torch.bool)
    return mask.tril() if causal else mask


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (130, 70), (3, 140), (5, 0), (0, 5)])
def test_causal_attention_is_anchored_top_left(kernel, device, queries, keys, causal):
    inputs = cross_inputs(device, queries, keys, heads=2, kv_heads=1, v_dim=32)
    assert_right(partial(kernel.attention, is_causal=causal, return_lse=True), inputs, block(queries, keys, causal))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["seqlens", "cumulative"])
def test_packed_sequences(kernel, device, causal, form):
    """Some are empty on one side, and padding follows the last."""
    queries, keys = [63, 0, 66, 1, 7], [5, 4, 70, 64, 0]
    mask = torch.block_diag(
        *(block(*sizes, causal) for sizes in zip(queries, keys, strict=True)), block(3, 9, False) & False
    )
    vector = partial(torch.tensor, dtype=torch.int32, device=device)
    options = {"seqlens_Q": vector(queries), "seqlens_KV": vector(keys)}
    if form == "cumulative":
        options = {"max_seqlen_Q": 66, "max_seqlen_KV": 70}
        for name, lengths in (("Q", queries), ("KV", keys)):
            options[f"cumulative_seqlen_{name}"] = vector([0, *accumulate(lengths)]).repeat_interleave(2)[::2]
    function = partial(kernel.attention, is_causal=causal, return_lse=True, **options)
    assert_right(function, cross_inputs(device, *mask.shape, heads=1), mask)


def test_offsets_beyond_the_tensors_are_clamped(kernel, device):
    inputs = cross_inputs(device, 10, 12, heads=1)

    def run(q_offsets, k_offsets):
        vectors = [torch.tensor(x, dtype=torch.int32, device=device) for x in (q_offsets, k_offsets)]
        return with_gradients(lambda *x: kernel.attention(*x, False, None, None, None, *vectors, 10, 12), inputs)

    assert_same_bits(run([-5, 4, 2**31 - 1], [0, 6, 900]), run([0, 4, 10], [0, 6, 12]))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences(kernel, dim, causal):
    inputs = cross_inputs("cuda", 1500, 2077, batch=2, heads=4, kv_heads=2, dim=dim)
    assert_right(partial(kernel.attention, is_causal=causal, return_lse=True), inputs, block(1500, 2077, causal))


def test_merged_branches_equal_additional_keys(kernel, device):
    def merged(q, k, v, extra_k, extra_v):
        near, far = kernel.na1d(q, k, v, 5, return_lse=True), kernel.attention(q, extra_k, extra_v, return_lse=True)
        return kernel.merge_attentions(*zip(near, far, strict=True))

    assert_right(merged, random_inputs(device, (30,), extras=4), reference.neighborhood_mask([30], 5))


def branches(device, count, dtype=torch.float32, dim=24):
    outputs = torch.randn(count, 2, 45, 3, dim, device=device, dtype=dtype)
    return list(outputs), list(3 * torch.randn(count, 2, 3, 45, device=device).mT)


@pytest.mark.parametrize(("count", "dim"), [(2, 24), (5, 1), (17, 8)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_merge_follows_its_formula(kernel, device, count, dim, dtype):
    outputs, lses = branches(device, count, dtype, dim)
    lse = torch.stack(lses).double().logsumexp(0)
    out = sum((own - lse).exp()[..., None] * output for own, output in zip(lses, outputs, strict=True))
    torch.testing.assert_close(kernel.merge_attentions(outputs, lses), (out.to(dtype), lse.float()))


@pytest.mark.parametrize("empty", [0, 1])
@pytest.mark.parametrize("train", [False, True])
def test_an_empty_branch_changes_nothing(kernel, device, empty, train):
    outputs, lses = ([x.clone() for x in tensors] for tensors in branches(device, 2))
    outputs[empty].fill_(torch.nan)
    lses[empty].fill_(-torch.inf)
    lses[1 - empty][0, 0] = -torch.inf  # Here both are empty.
    outputs[1 - empty][0, 0] = 0
    leaves = [x.requires_grad_(train) for x in outputs + lses]
    before = [x.detach().clone() for x in leaves]
    out, lse = kernel.merge_attentions(outputs, lses)
    assert_same_bits((out, lse), (outputs[1 - empty], lses[1 - empty]))
    if train:
        grads = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
        assert all(grad.isfinite().all() for grad in grads)
        assert not grads[empty].any() and not grads[2 + empty].any()
    torch.testing.assert_close(leaves, before, rtol=0, atol=0, equal_nan=True)


def test_merge_has_second_and_forward_derivatives(kernel):
    leaves = [torch.randn(1, 2, 2, *dim, dtype=torch.float64, requires_grad=True) for dim in ([3], [3], [], [])]
    assert torch.autograd.gradcheck(lambda *x: kernel.merge_attentions(x[:2], x[2:]), leaves, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *x: kernel.merge_attentions(x[:2], x[2:]), leaves)


def test_a_window_as_large_as_the_grid_is_full_attention(kernel, device):
    inputs = random_inputs(device, (5, 6))
    full = kernel.attention(*(x.flatten(1, 2) for x in inputs))
    torch.testing.assert_close(bind(kernel.na2d, (5, 6))(*inputs).flatten(1, 2), full)
