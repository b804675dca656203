"""`attn_mask` as bools and as a bias, on top of the other masks."""

from itertools import product

import gradient_checks
import pytest
import torch
from support import (
    assert_right,
    assert_right_flash,
    assert_same_bits,
    capture,
    check,
    flip,
    index_qkv,
    paginate,
    random_qkv,
)


def random_mask(device, kind, *shape):
    if kind == torch.bool:
        return torch.rand(shape, device=device) < 0.6
    return (
        (2 * torch.randn(shape, device=device)).masked_fill(torch.rand(shape, device=device) < 0.2, -torch.inf).to(kind)
    )


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (70, 160), (70, 151)])  # 160 keys are read in aligned pieces.
def test_a_mask_for_each_head(kernel, device, kind, queries, keys):
    mask = random_mask(device, kind, 2, 4, queries, keys)
    check(kernel, *random_qkv(device, 2, queries=queries, keys=keys, dim=16), attn_mask=mask, is_causal=queries == 1)


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_with_every_other_option(kernel, device, kind):
    qkv = random_qkv(device, 2, queries=40, keys=96, dim=16)
    options = {"sliding_window": 50, "sink_tokens": 3, "softcap": 2.0, "scale": -0.4}
    options |= {"kv_lengths": torch.tensor([90, 30], device=device), "alibi_slopes": torch.rand(4, device=device) / 8}
    mask = random_mask(device, kind, 2, 1, 40, 96)
    sinks = torch.randn(4, device=device)
    check(kernel, *qkv, attn_mask=mask, sink_logits=sinks, **options)
    gradient_checks.check(kernel, *qkv, sinks, **{"attn_mask" if kind == torch.bool else "bias": mask}, **options)


SHAPES = [*product((1, 2), (1, 2), (1, 20), (1, 32)), (32,), (20, 32), (2, 1, 32)]


def test_a_bias_gets_its_gradient_however_it_broadcasts(kernel, portable_device):
    qkv = random_qkv(portable_device, 2, 2, 1, queries=20, keys=32, dim=16, dtype=torch.float32)
    sinks = torch.randn(2, device=portable_device)  # Without them, a bias that is the same for all keys does nothing.
    for shape in SHAPES:
        gradient_checks.check(kernel, *qkv, sinks, bias=torch.randn(shape, device=portable_device))


@pytest.mark.parametrize("dim", [64, 512])
def test_the_gradients_of_a_bias_in_16_bits(kernel, device, dim):
    qkv = random_qkv(device, 1, 2, 1, queries=70, keys=80, dim=dim)
    gradient_checks.check(kernel, *qkv, bias=random_mask(device, torch.bfloat16, 70, 80), is_causal=False)


def test_only_the_bias_needs_a_gradient(kernel, portable_device):
    qkv = random_qkv(portable_device, queries=5, keys=9, dim=16, dtype=torch.float32)
    bias, weights = torch.randn(5, 9, device=portable_device), [torch.randn_like(qkv[0])]
    expected = gradient_checks.gradients(lambda x: gradient_checks.reference(*qkv, attn_mask=x), [bias], weights)
    for function in (kernel.hydra, torch.compile(kernel.hydra, fullgraph=True, backend="aot_eager")):
        actual = gradient_checks.gradients(lambda x, f=function: [f(*qkv, attn_mask=x)], [bias], weights)
        gradient_checks.assert_gradients(actual, expected, torch.float32)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_a_bias_without_scores(kernel, portable_device, queries, keys):
    qkv = random_qkv(portable_device, queries=queries, keys=keys, dim=16)
    for shape in ((queries, keys), (1, 1)):
        bias = torch.ones(shape, device=portable_device, requires_grad=True)
        kernel.hydra(*qkv, attn_mask=bias).sum().backward()
        assert_same_bits(bias.grad, torch.zeros_like(bias))


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_query_whose_keys_are_all_hidden(kernel, device, kind):
    leaves = [x.requires_grad_() for x in random_qkv(device, queries=20, keys=80, dim=16)]
    mask = random_mask(device, kind, 20, 80)
    mask[3] = False if kind == torch.bool else -torch.inf
    out, lse = kernel.hydra(*leaves, attn_mask=mask, return_lse=True)
    assert not out[:, :, 3].any() and (lse[:, :, 3] == -torch.inf).all()
    grads = torch.autograd.grad(out, leaves, torch.randn_like(out))
    assert all(x.isfinite().all() for x in grads) and not grads[0][:, :, 3].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_least_number_is_a_bias_like_any_other(kernel, device, dtype):
    """transformers hides keys with it. A query that has it for all keys gets their mean, as in eager attention."""
    qkv = random_qkv(device, queries=20, keys=80, dim=16, dtype=dtype)
    bias = torch.where(random_mask(device, torch.bool, 20, 80), 0, torch.finfo(dtype).min).to(dtype)
    bias[3] = torch.finfo(dtype).min
    check(kernel, *qkv, attn_mask=bias, is_causal=False)
    gradient_checks.check(kernel, *qkv, bias=bias, is_causal=False, through_lse=False)


def test_what_the_other_masks_hide_may_be_nan(kernel, device):
    qkv = random_qkv(device, queries=40, keys=40, dim=16)
    bias = torch.randn(40, 40, device=device).tril() + torch.full((40, 40), torch.nan, device=device).triu(1)
    check(kernel, *qkv, attn_mask=bias)
    gradient_checks.check(kernel, *qkv, bias=bias)


def test_a_mask_in_any_layout(kernel, portable_device):
    qkv = random_qkv(portable_device, queries=32, keys=32, dim=16)
    wide = random_mask(portable_device, torch.float16, 33, 64)
    for mask in (
        wide[:32, :32],
        wide[:32, 1:33],
        wide[:32, :32],
        wide[:32, ::2],
        wide[:32, :32].T,
        wide[:1, :32].expand(32, 32),
    ):
        check(kernel, *qkv, attn_mask=mask)


def test_a_tree_of_drafts(kernel, device):
    """Each draft sees the context, its ancestors and itself."""
    q, k, v = index_qkv(device, queries=4, keys=16)
    mask = torch.ones(4, 16, dtype=torch.bool, device=device)
    mask[:, 2:6] = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]).bool()
    out = kernel.hydra(q, k, v, attn_mask=mask, kv_lengths=torch.tensor([6], device=device))
    torch.testing.assert_close(out[0, 0, :, 0].cpu(), torch.tensor([3 / 3, 6 / 4, 7 / 4, 12 / 5]))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("padding", [0, 5])
def test_drafts_on_pages(kernel, device, fp8, padding):
    q, k, v = map(flip, random_qkv(device, 2, queries=4, keys=160, dim=32))
    k, v = (x.to(torch.float8_e4m3fn) if fp8 else x for x in (k, v))
    pools, table = paginate([k, v], 16)
    mask, lengths = random_mask(device, torch.bool, 2, 1, 4, 160), torch.tensor([150, 21], device=device).int()
    options = {"cache_leftpad": torch.full_like(lengths, padding)} if padding else {}
    options |= {"cache_seqlens": lengths, "block_table": table, "causal": True, "return_softmax_lse": True}
    result = kernel.flash_attn_with_kvcache(q, *pools, attn_mask=mask, **options)
    assert_right_flash(
        result, q, k[:, padding:], v[:, padding:], attn_mask=mask[..., padding:], kv_lengths=lengths - padding
    )


def test_a_mask_must_fit_a_cache_that_has_grown(kernel, portable_device):
    q, k, v = random_qkv(portable_device, keys=21, dim=16)
    mask = random_mask(portable_device, torch.bool, 20)
    for _ in range(3):
        check(kernel, q, k[:, :, :20], v[:, :, :20], attn_mask=mask)
    with pytest.raises(ValueError, match=r"^attn_mask must broadcast to .*\[1, 4, 1, 21\], got \[20\]"):
        kernel.hydra(q, k, v, attn_mask=mask, return_lse=True)


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        (torch.ones(2, 3, 5), ValueError),
        (torch.ones(5, 3), ValueError),
        (torch.ones(1, 1, 1, 3, 5), ValueError),
        (torch.ones(3, 5, device="meta"), ValueError),
        (torch.ones(3, 5, dtype=torch.int64), TypeError),
        (torch.ones(3, 5, dtype=torch.float64), TypeError),
        ([[True] * 5] * 3, TypeError),
    ],
)
def test_a_bad_mask_is_named(kernel, mask, error):
    qkv = random_qkv("cpu", queries=3, keys=5)
    for function in (kernel.flash_attn_func, kernel.flash_attn_with_kvcache):
        with pytest.raises(error, match=r"^attn_mask must"):
            function(*map(flip, qkv), attn_mask=mask)
    with pytest.raises(error, match=r"^attn_mask must"):
        kernel.hydra(*qkv, attn_mask=mask)


@pytest.mark.gpu
def test_a_graph_reads_the_mask_at_each_replay(kernel):
    qkv, mask = random_qkv("cuda", queries=4, keys=4000), random_mask("cuda", torch.bool, 4, 4000)
    kernel.hydra(*qkv, attn_mask=mask)
    graph, out = capture(lambda: kernel.hydra(*qkv, attn_mask=mask))
    mask.logical_not_()
    graph.replay()
    assert_right(out, *qkv, attn_mask=mask)
