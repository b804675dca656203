"""Packed batches as servers pass them: with maxima that are too small, and starts in buffers that are too long."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_right_flash,
    assert_same_bits,
    capture,
    flip,
    paginate,
    random_qkv,
    runs_on_cpu_backend,
    starts,
)


def packed_qkv(device, queries, keys, dim=64):
    return [flip(x)[0] for x in random_qkv(device, queries=queries, keys=keys, dim=dim)]


def assert_right_packed(result, q, k, v, cu_q, cu_k, **options):
    out, lse = result[:2]
    for row in range(len(cu_q) - 1):
        own, seen = (slice(*cu[row : row + 2].tolist()) for cu in (cu_q, cu_k))
        if own.start < own.stop:
            assert_right_flash(
                (out[None, own], lse[None, :, own]), q[None, own], k[None, seen], v[None, seen], **options
            )


def with_gradients(kernel, qkv, cu_q, cu_k, most):
    leaves = [x.detach().requires_grad_() for x in qkv]
    out, lse, _ = kernel.flash_attn_varlen_func(*leaves, cu_q, cu_k, most, most, causal=True, return_attn_probs=True)
    return out, lse, *torch.autograd.grad(out, leaves, qkv[0].flip(0))


@pytest.mark.parametrize("most", [1, 2, 16, 19])
@pytest.mark.parametrize("lengths", [[1, 20, 3], [70, 0, 1]])
def test_the_maximum_is_a_hint(kernel, device, lengths, most):
    qkv, cu = packed_qkv(device, sum(lengths), sum(lengths)), starts(lengths, device)
    results = with_gradients(kernel, qkv, cu, cu, most)
    assert_right_packed(results, *qkv, cu, cu)
    torch.testing.assert_close(results[2:], with_gradients(kernel, qkv, cu, cu, 70)[2:], rtol=0.03, atol=0.03)


def test_any_batch_under_a_small_maximum(kernel, triton_device):
    @settings(max_examples=6 if triton_device == "cuda" else 12)
    @given(
        sizes=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 700)), min_size=1, max_size=4),
        most=st.sampled_from([1, 3]),
        causal=st.booleans(),
        window=st.sampled_from([(-1, -1), (5, 2), (300, -1)]),
    )
    def run(sizes, most, causal, window):
        cu_q, cu_k = (starts(lengths, triton_device) for lengths in zip(*sizes, strict=True))
        qkv = packed_qkv(triton_device, int(cu_q[-1]) + 4, int(cu_k[-1]) + 1, dim=16)
        options = {"causal": causal, "window_size": window, "return_attn_probs": True}
        result = kernel.flash_attn_varlen_func(*qkv, cu_q, cu_k, most, 1, **options)
        assert_right_packed(result, *qkv, cu_q, cu_k, is_causal=causal, window_size=window)

    run()


def test_a_paged_prompt_among_decoding_rows(kernel, portable_device):
    q = packed_qkv(portable_device, 11, 1)[0]
    _, k, v = map(flip, random_qkv(portable_device, batch=3, keys=64))
    pools, table = paginate([k, v], 16)
    cu_q, cu_k = starts([1, 9, 1], q.device), starts([64] * 3, q.device)
    options = {"causal": True, "block_table": table, "return_attn_probs": True}
    result = kernel.flash_attn_varlen_func(q, *pools, cu_q, cu_k, 1, 64, **options)
    assert_right_packed(result, q, k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k)


@pytest.mark.gpu
def test_a_graph_for_decoding_replays_a_prompt(kernel):
    qkv, cu_q, cu_k = packed_qkv("cuda", 300, 9000), starts([1] * 3, "cuda"), starts([3000] * 3, "cuda")

    def run():
        return kernel.flash_attn_varlen_func(*qkv, cu_q, cu_k, 1, 3000, causal=True, return_attn_probs=True)

    run()
    graph, result = capture(run)
    cu_q.copy_(starts([1, 290, 9], "cuda"))
    graph.replay()
    assert_right_packed(result, *qkv, cu_q, cu_k)


@pytest.mark.kernels_ci
@pytest.mark.parametrize(("tail", "most"), [([0, 0], 120), ([0, 0], 16), ([200, 150, -1], 120)])
def test_the_batch_ends_where_its_starts_fall(kernel, device, tail, most):
    qkv, cu = packed_qkv(device, 210, 210, dim=128), starts([120, 80], device)
    buffer = torch.cat([cu, cu.new_tensor(tail)])
    results = with_gradients(kernel, qkv, buffer, buffer, most)
    assert_right_packed(results, *qkv, cu, cu)
    assert not any(x[200:].any() for x in (results[0], *results[2:]))
    torch.testing.assert_close(results[2:], with_gradients(kernel, qkv, cu, cu, 120)[2:], rtol=0.03, atol=0.03)


def test_a_long_buffer_of_starts(kernel, blind_device):
    """The fall, and then a rise, come after more starts than a block reads at a time."""
    q, k, v = (x[:, :1] for x in packed_qkv(blind_device, 5, 5, dim=16))
    cu = torch.tensor([0] * 300 + [5, 0, 0], device=blind_device)
    assert_right_packed(
        kernel.flash_attn_varlen_func(q, k, v, cu, cu, 5, 5, return_attn_probs=True), q, k, v, cu, cu, is_causal=False
    )
    cu[-1] = 1
    assert kernel.flash_attn_varlen_func(q, k, v, cu, cu, 5, 5).isnan().all()


OVERLAPPING = [[-5, 9, 4, 2**31 - 1], [70, 0, 3, -(2**31)], [0, 20, 40, 10, 30]]
PAST_THE_END = [[0, 20, 41], [-5, 9, 2**31 - 1], [30, 70, 0], [50, 50, 50]]
BELOW_ZERO = [[-5, 9, 40], [0, -1, 5], [-9, -5, -5]]
MALFORMED = [
    *((cu, "must not rise") for cu in OVERLAPPING),
    *((cu, f"reaches {max(cu)}, .* only 40") for cu in PAST_THE_END),
    *((cu, "must not begin a sequence below 0") for cu in BELOW_ZERO),
]


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(("cu", "message"), MALFORMED)
def test_the_cpu_refuses_malformed_starts(kernel, cu, message, name):
    given = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.arange(len(cu))) | {name: torch.tensor(cu)}
    with pytest.raises(ValueError, match=rf"^{name} {message}"):
        kernel.flash_attn_varlen_func(*packed_qkv("cpu", 40, 40), **given, max_seqlen_q=40, max_seqlen_k=40)


@pytest.mark.parametrize("most", [2, 40])
@pytest.mark.parametrize("cu", [cu for cu, _ in MALFORMED])
def test_malformed_starts_give_nan(kernel, blind_device, cu, most):
    qkv, cu = packed_qkv(blind_device, 40, 40, dim=128), torch.tensor(cu, dtype=torch.int32, device=blind_device)
    rising = torch.arange(len(cu), device=blind_device)
    for pair in ((cu, rising), (rising, cu)):
        assert all(x.isnan().all() for x in with_gradients(kernel, qkv, *pair, most))


@pytest.mark.parametrize(("queries", "keys"), [([5, 6], [50, 50]), ([5, 5], [50, 51])])
def test_starts_past_the_end_give_nan_on_a_work_list(kernel, blind_device, queries, keys):
    offsets = starts(queries, blind_device), starts(keys, blind_device)
    assert kernel.flash_attn_varlen_func(*packed_qkv(blind_device, 10, 100), *offsets, 6, 51, causal=True).isnan().all()


@pytest.mark.parametrize("cu_k", BELOW_ZERO)
@pytest.mark.parametrize("queries", [1, 5])
def test_starts_below_zero_on_pages(kernel, device, cu_k, queries):
    q, k, v = packed_qkv(device, 2 * queries, 96)
    pages, table = paginate([x.view(2, 48, *x.shape[1:]) for x in (k, v)], 16)
    offsets = starts([queries] * 2, device), torch.tensor(cu_k, dtype=torch.int32, device=device)
    call = partial(kernel.flash_attn_varlen_func, q, *pages, *offsets, queries, 48, causal=True, block_table=table)
    if runs_on_cpu_backend(kernel, q):
        with pytest.raises(ValueError, match=r"^cu_seqlens_k must not begin a sequence below 0"):
            call()
    else:
        assert call().isnan().all()


@pytest.mark.parametrize("queries", [1, 5])
def test_an_unused_part_of_a_span_may_pass_the_end(kernel, device, queries):
    qkv = packed_qkv(device, 2 * queries, 100)
    cu_q, used = starts([queries] * 2, device), starts([60, 40], device)
    options = {"seqused_k": used.diff(), "causal": True, "return_attn_probs": True}
    result = kernel.flash_attn_varlen_func(*qkv, cu_q, starts([60, 60], device), queries, 60, **options)
    assert_right_packed(result, *qkv, cu_q, used)


def test_no_start_may_pass_int32(kernel, device):
    q, k, v = packed_qkv(device, 2, 100)
    offsets = starts([1, 1], device), torch.tensor([0, 60, 2**31], device=device)
    used = starts([60, 40], device).diff()
    call = partial(kernel.flash_attn_varlen_func, q, k, v, *offsets, 1, 60, seqused_k=used)
    if runs_on_cpu_backend(kernel, q):
        with pytest.raises(ValueError, match=r"^cu_seqlens_k reaches 2147483648, but offsets must be below"):
            call()
    else:
        assert call().isnan().all()


@pytest.mark.parametrize("most", [2, 40])
@pytest.mark.parametrize(("cu", "first", "stop"), [([0], 0, 0), ([0, 9, 40], 0, 40), ([30, 40, 0], 30, 40)])
def test_starts_reach_nothing_outside_the_tensors(kernel, device, cu, first, stop, most):
    surrounded = torch.full((3, 140, 2, 16), torch.nan, device=device, dtype=torch.bfloat16)
    surrounded[:, 50:90] = 1
    cu = torch.tensor(cu, dtype=torch.int32, device=device)
    expected = torch.zeros_like(surrounded[0, :40])
    expected[first:stop] = 1
    assert_same_bits(kernel.flash_attn_varlen_func(*surrounded[:, 50:90], cu, cu, most, 40), expected)
