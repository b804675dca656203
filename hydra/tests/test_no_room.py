"""Appending a token for which the cache has no room: an error where the host knows, and otherwise NaN."""

import pytest
import torch
from support import assert_right_flash, assert_same_bits, capture, flip, index_qkv, paginate, random_qkv, starts

pytestmark = pytest.mark.kernels_ci


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("length", "tokens"), [(16, 1), (14, 3), (2**40, 1)])
def test_an_int_length_is_refused_before_anything_is_written(kernel, portable_device, paged, length, tokens):
    q, k, v = map(flip, random_qkv(portable_device, queries=tokens, keys=tokens, dim=16))
    caches, table = q.new_zeros(2, 1, 16, 2, 16), None
    if paged:
        caches, table = caches.view(2, 4, 4, 2, 16), torch.arange(4, device=q.device)[None]
    with pytest.raises(ValueError, match=r"^cache_seqlens .* holds only 16"):
        kernel.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=length, block_table=table)
    assert not caches.any()


@pytest.mark.parametrize(
    ("name", "indices"),
    [
        ("cache_seqlens", {"cache_seqlens": [0, 4]}),
        ("cache_seqlens", {"cache_seqlens": [0, -1]}),
        ("cache_batch_idx", {"cache_seqlens": [0, 0], "cache_batch_idx": [0, 2]}),
        ("block_table", {"cache_seqlens": [0, 4], "block_table": [[0, -1], [1, -1]]}),
    ],
)
def test_the_cpu_refuses_before_anything_is_written(kernel, name, indices):
    q, k, v = map(flip, random_qkv("cpu", batch=2, keys=1, dim=16))
    caches = q.new_zeros(2, 2, 4, 2, 16)
    with pytest.raises(ValueError, match=rf"^{name} .*row 1"):
        kernel.flash_attn_with_kvcache(q, *caches, k, v, **{key: torch.tensor(x) for key, x in indices.items()})
    assert not caches.any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("paged", [False, True])
def test_only_the_queries_that_lack_a_token_get_nan(kernel, blind_device, paged, causal):
    """Of three new tokens, row 0 has room for one, row 1 for none, and row 2 for all. A fourth row is not in use."""
    q, k, v = map(flip, index_qkv(blind_device, 3, 11, batch=4))
    storage = torch.stack([k[:, :8], v[:, :8]]).contiguous()
    expected, lengths = storage.clone(), torch.tensor([7, 8, 5], device=q.device)
    caches, table = storage[:, :3], None
    if paged:
        caches = storage.view(2, 8, 4, 1, 16)
        table = torch.tensor([[0, 1, -1], [2, 3, 99], [4, 5, -1]], device=q.device)
    options = {"cache_seqlens": lengths, "block_table": table, "causal": causal, "return_softmax_lse": True}
    out, lse = kernel.flash_attn_with_kvcache(q[:3], *caches, k[:3, 7:10], v[:3, 7:10] + 8, **options)
    expected[0, 0, 7], expected[1, 0, 7] = k[0, 7], 15
    expected[0, 2, 5:], expected[1, 2, 5:] = k[2, 7:10], v[2, 7:10] + 8
    assert_same_bits(storage, expected)
    nan = torch.nan
    means = [[4.5, nan, nan], [nan] * 3, [25 / 6, 41 / 7, 58 / 8]] if causal else [[nan] * 3, [nan] * 3, [58 / 8] * 3]
    torch.testing.assert_close(out[:, :, 0, 0].cpu(), torch.tensor(means), equal_nan=True)
    assert torch.equal(lse[:, 0].isnan(), out[:, :, 0, 0].isnan())


@pytest.mark.parametrize("num_splits", [0, 3])
@pytest.mark.parametrize("queries", [1, 150])
def test_a_full_row_leaves_the_others_right(kernel, blind_device, queries, num_splits):
    q, k, v = map(flip, random_qkv(blind_device, batch=2, heads=2, kv_heads=1, queries=queries, keys=400))
    lengths = torch.tensor([400, 400 - queries], device=q.device)
    options = {"cache_seqlens": lengths, "causal": True, "num_splits": num_splits, "return_softmax_lse": True}
    out, lse = kernel.flash_attn_with_kvcache(q, k.clone(), v.clone(), k[:, -queries:], v[:, -queries:], **options)
    assert out[0].isnan().all() and lse[0].isnan().all()
    assert_right_flash((out[1:], lse[1:]), q[1:], k[1:], v[1:])


def test_a_missing_page_spoils_the_windows_that_reach_it(kernel, blind_device):
    q, k, v = map(flip, random_qkv(blind_device, queries=12, keys=12, dim=16))
    pools, table = q.new_zeros(2, 3, 4, 2, 16), torch.tensor([[0, -1, 2]], device=q.device)
    options = {"cache_seqlens": 0, "block_table": table, "causal": True, "window_size": (1, 0)}
    out = kernel.flash_attn_with_kvcache(q, *pools, k, v, **options)
    assert out[0].isnan().flatten(1).any(1).nonzero().flatten().tolist() == [4, 5, 6, 7, 8]


def test_a_negative_row_is_padding(kernel, device):
    q, k, v = map(flip, random_qkv(device, batch=2, keys=1, dim=16))
    storage = torch.ones(2, 4, 5, 2, 16, device=device, dtype=q.dtype)
    rows, lengths = torch.tensor([[-1, 0], [5, 0]], device=device)
    out = kernel.flash_attn_with_kvcache(q, *storage[:, 1:3], k, v, cache_seqlens=lengths, cache_batch_idx=rows)
    assert not out[0].any() and (storage != 1).any(-1).any(-1).nonzero().tolist() == [[0, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize("paged", [False, True])
def test_a_negative_length_gets_nan_and_writes_nothing(kernel, blind_device, paged):
    q, k, v = map(flip, random_qkv(blind_device, batch=2, keys=1, dim=16))
    storage = q.new_ones(2, 2, 4, 2, 16)
    lengths = torch.tensor([-1, 0], device=q.device)
    table = torch.tensor([[0], [1]], device=q.device) if paged else None
    options = {"cache_seqlens": lengths, "block_table": table, "return_softmax_lse": True}
    out, lse = kernel.flash_attn_with_kvcache(q, *storage, k, v, **options)
    assert out[0].isnan().all() and (storage[:, 0] == 1).all()
    assert_right_flash((out[1:], lse[1:]), q[1:], k[1:], v[1:])


def overlong_call(kernel, form, q, k, v, lengths, window):
    """Attend from two rows that each have room for 256 keys, with the lengths given in one of their forms."""
    options = {"causal": True, "window_size": window}
    lengths = torch.tensor(lengths, dtype=torch.int32, device=q.device)
    pages, table = paginate([k, v], 16)
    if form == "rows":
        return kernel.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options)
    if form == "pages":
        return kernel.flash_attn_with_kvcache(q, *pages, cache_seqlens=lengths, block_table=table, **options)
    options |= {"cu_seqlens_q": starts([q.shape[1]] * 2, q.device), "max_seqlen_q": q.shape[1], "max_seqlen_k": 256}
    if form == "spans":
        caches = [x.flatten(0, 1) for x in (k, v)]
        options |= {"cu_seqlens_k": starts([256, 256], q.device), "seqused_k": lengths}
    else:
        caches = pages
        options |= {"cu_seqlens_k": starts(lengths.tolist(), q.device), "block_table": table}
    return kernel.flash_attn_varlen_func(q.flatten(0, 1), *caches, **options).view(q.shape)


FORMS = ["rows", "pages", "spans", "offsets on pages"]


@pytest.mark.parametrize("form", FORMS)
def test_the_cpu_refuses_a_length_beyond_the_capacity(kernel, form):
    q, k, v = map(flip, random_qkv("cpu", batch=2, keys=256, dim=16))
    with pytest.raises(ValueError, match=r"^(cache_seqlens|cu_seqlens_k) .*row 0 257 keys.* only 256"):
        overlong_call(kernel, form, q, k, v, [257, 256], window=None)


@pytest.mark.parametrize(("queries", "window"), [(1, None), (1, (0, 0)), (150, None), (150, (0, 0))])
@pytest.mark.parametrize("form", FORMS)
def test_a_length_beyond_the_capacity_gets_nan(kernel, blind_device, form, queries, window):
    dim = 16 if blind_device == "cpu" else 128
    q, k, v = map(flip, random_qkv(blind_device, batch=2, heads=2, kv_heads=1, queries=queries, keys=256, dim=dim))
    expected = overlong_call(kernel, form, q, k, v, [256, 256], window)
    out = overlong_call(kernel, form, q, k, v, [257, 256], window)
    assert expected.isfinite().all() and out[0].isnan().all()
    assert_same_bits(out[1], expected[1])


@pytest.mark.parametrize("queries", [1, 150])
def test_a_length_without_any_room_gets_nan(kernel, blind_device, queries):
    dim = 16 if blind_device == "cpu" else 128
    q, k, v = map(flip, random_qkv(blind_device, batch=2, heads=2, kv_heads=1, queries=queries, keys=256, dim=dim))
    lengths = torch.tensor([257, 256], dtype=torch.int32, device=blind_device)
    padding = torch.full_like(lengths, 256)
    out = kernel.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, cache_leftpad=padding, causal=True)
    assert out[0].isnan().all() and not out[1].any()


@pytest.mark.parametrize("most", [1, 9])
def test_padding_gets_zeros_whatever_its_length(kernel, device, most):
    q, k, v = map(flip, random_qkv(device, batch=2, queries=9, keys=32, dim=64))
    indices = {"cache_seqlens": torch.full((2,), 33), "cache_batch_idx": torch.tensor([-1, 2])}
    indices = {name: x.to(device, torch.int32) for name, x in indices.items()}
    packing = {"cu_seqlens_q": starts([9, 9], device), "max_seqlen_q": most}
    assert not kernel.flash3.flash_attn_with_kvcache(q.flatten(0, 1), k, v, **indices, **packing, causal=True).any()


def test_an_int_beyond_the_capacity_is_refused(kernel, device):
    q, k, v = map(flip, random_qkv(device, keys=16, dim=16))
    with pytest.raises(ValueError, match=r"^cache_seqlens is 17, but a row holds only 16$"):
        kernel.flash_attn_with_kvcache(q, k, v, cache_seqlens=17)


def test_a_row_beyond_the_cache_gets_nan_and_writes_nothing(kernel, blind_device):
    q, k, v = map(flip, random_qkv(blind_device, keys=1, dim=16))
    storage, rows = q.new_ones(2, 4, 5, 2, 16), torch.tensor([2], device=q.device)
    out = kernel.flash_attn_with_kvcache(q, *storage[:, 1:3], k, v, cache_seqlens=0, cache_batch_idx=rows)
    assert out.isnan().all() and (storage == 1).all()


@pytest.mark.gpu
def test_a_replay_past_the_capacity(kernel):
    q, k, v = map(flip, random_qkv("cuda", batch=2, keys=16))
    lengths = torch.tensor([15, 15], device="cuda")

    def step():
        return kernel.flash_attn_with_kvcache(q, k, v, k[:, :1], v[:, :1], cache_seqlens=lengths)

    expected = step()
    graph, out = capture(step)
    lengths[0] = 16
    graph.replay()
    assert out[0].isnan().all()
    assert_same_bits(out[1], expected[1])
