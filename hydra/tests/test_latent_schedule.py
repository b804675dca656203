"""Any batch, under any division of its work. Rows are narrow, except on a GPU, whose kernels are for real widths."""

from contextlib import contextmanager

import pytest
import torch
from common.loading import forget_calls, internal
from hypothesis import given, settings
from hypothesis import strategies as st
from latent_cases import by_token, integers, judge, listed_counts, make_cache, make_paged, random_lists, spoil_unseen
from support import assert_same_bits, starts


@contextmanager
def multiprocessors(kernel, count):
    """Make the GPU backend believe that there are so many."""
    runtime = internal(kernel, "_common.runtime")
    describe = runtime.describe
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "describe", lambda device: describe(device)._replace(multiprocessors=count))
        forget_calls(kernel, patch.setattr)
        yield


def widths(device):
    return (576, 512) if device == "cuda" else (24, 16)


def attend_packed(kernel, case, queries, value_dim, **options):
    q, k, v, qv = case.parts(value_dim)
    return kernel.flash3.flash_attn_with_kvcache(
        q,
        k,
        v,
        qv=qv,
        cache_seqlens=case.lengths,
        page_table=case.table,
        cu_seqlens_q=starts(queries, q.device),
        return_softmax_lse=True,
        **{"causal": True} | options,
    )


@settings(max_examples=25)
@given(
    requests=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 9) | st.integers(0, 400)), min_size=1, max_size=5),
    heads=st.sampled_from([1, 3, 16, 20, 70]),
    page_size=st.sampled_from([1, 5, 16, 64]),
    causal=st.booleans(),
    count=st.integers(1, 12),
)
def test_any_packed_batch(kernel, device, requests, heads, page_size, causal, count):
    queries, lengths = zip(*requests, strict=True)
    width, value_dim = widths(device)
    page_size = 16 if device == "cuda" else page_size  # Each size would take another compilation.
    case = make_paged(device, queries, lengths, heads=heads, width=width, page_size=page_size, causal=causal)
    with multiprocessors(kernel, count):
        case.judge(*attend_packed(kernel, case, queries, value_dim, causal=causal), flash_mla=False)


@settings(max_examples=20)
@given(
    tokens=st.integers(1, 4) | st.integers(32, 36),
    heads=st.sampled_from([1, 7, 16, 33, 65]),
    listed=st.integers(1, 300),
    count=st.integers(1, 12),
)
def test_any_lists(kernel, device, tokens, heads, listed, count):
    if tokens >= 32:  # So many jobs are dealt out whole.
        heads, listed, count = min(heads, 33), listed % 40 + 1, 1
    width, value_dim = widths(device)
    cache, rows = make_cache(device, 1, 90, width)
    q = torch.randn(tokens, heads, width, device=device, dtype=torch.bfloat16)
    indices = random_lists(device, (tokens, listed), 90)
    counts = listed_counts(indices, 90)
    spoil_unseen(cache, counts)
    with multiprocessors(kernel, count):
        out, lse = kernel.sparse_attention(q, cache[0, :, 0], indices, value_dim=value_dim, return_lse=True)
    judge(out, q, rows, counts, lse=lse, flash_mla=False)


@pytest.mark.parametrize("heads", [16, 32, 40])
@pytest.mark.parametrize("count", [1, 40])
def test_many_short_lists_into_an_fp8_cache(kernel, gpu_path, heads, count):
    """A block's pieces have one to four tiles, so they begin with any producer, and at any lap of its rings."""
    cache, rows = make_cache("cuda", 3, 64, 656)
    q = torch.randn(400, 1, heads, 576, device="cuda", dtype=torch.bfloat16)
    indices = random_lists("cuda", (len(q), 1, 200), len(rows))
    lengths = torch.randint(-60, 220, (len(q),), device="cuda", dtype=torch.int32)
    options = {"is_fp8_kvcache": True, "indices": indices, "topk_length": lengths}
    with multiprocessors(kernel, count):
        out, lse = kernel.flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)
    judge(out, q, rows, listed_counts(indices, len(rows), lengths), lse=by_token(lse))


@pytest.mark.parametrize(("pieces", "heads"), [(12, 20), (40, 3), (260, 1)])
def test_one_long_row_in_many_pieces(kernel, blind_device, pieces, heads):
    width, value_dim = widths(blind_device)
    case = make_paged(blind_device, [1], [pieces * 192], heads=heads, width=width, page_size=16)
    with multiprocessors(kernel, 300):
        case.judge(*attend_packed(kernel, case, [1], value_dim), flash_mla=False)


def test_more_jobs_than_the_planner_takes_at_once(kernel, blind_device):
    queries = [0] * 100 + [1, 2] + [0] * 160 + [3] + [0] * 9
    lengths = [count * 150 for count in queries]
    width, value_dim = widths(blind_device)
    case = make_paged(blind_device, queries, lengths, width=width, page_size=16)
    case.judge(*attend_packed(kernel, case, queries, value_dim), flash_mla=False)


def test_one_split_gives_the_same_bits_in_any_batch(kernel, device):
    queries, (width, value_dim) = [1, 6, 2], widths(device)
    case = make_paged(device, queries, [500, 70, 9], width=width, page_size=16)
    out, lse = attend_packed(kernel, case, queries, value_dim, num_splits=1)
    case.judge(out, lse, flash_mla=False)
    case.q, case.table, case.lengths = case.q[:1], case.table[:1], case.lengths[:1]
    assert_same_bits(attend_packed(kernel, case, [1], value_dim, num_splits=1), (out[:1], lse[:, :1]))


def planned_pieces(kernel, monkeypatch, lengths, count):
    """Return the tiles of each piece that the planner's table gives each team."""
    attention, pieces = internal(kernel, "_device.latent.attention"), {}

    def record(call, piece, V):
        team = attention.tl.program_id(0).handle.data.item()
        pieces.setdefault(team, []).append(piece.steps.handle.data.item() * V.block_n)

    monkeypatch.setattr(attention, "attend_piece", record)
    q, cache = torch.zeros(len(lengths), 1, 4, 16).half(), torch.zeros(len(lengths), max(lengths), 1, 16).half()
    with multiprocessors(kernel, count):
        kernel.flash3.flash_attn_with_kvcache(
            None, None, cache, qv=q, only_qv=True, cache_seqlens=integers(lengths, "cpu")
        )
    return list(pieces.values())


def test_a_uniform_batch_that_nearly_fills_the_gpu_is_not_split(kernel, interpreter, monkeypatch):
    assert planned_pieces(kernel, monkeypatch, [4096] * 31, count=16) == [[4096]] * 31


def test_a_ragged_batch_is_shared_evenly(kernel, interpreter, monkeypatch):
    lengths = [32768, 64, 4096, 32, 512]
    keys = [sum(pieces) for pieces in planned_pieces(kernel, monkeypatch, lengths, count=16)]
    assert sum(keys) == sum(lengths) and max(keys) < 1.05 * sum(lengths) / 32


def test_an_unpaged_cache_with_left_padding(kernel, portable_device):
    """This is the form that transformers' models take."""
    lengths, pads = [100, 70, 40], [0, 37, 38]
    q = torch.randn(3, 4, 5, 24, device=portable_device)
    cache = torch.randn(3, 100, 24, device=portable_device)
    key, query = torch.arange(100), torch.arange(4)[:, None]
    seen = [(key >= pad) & (key <= length - 4 + query) for length, pad in zip(lengths, pads, strict=True)]
    counts, rows = torch.block_diag(*seen).long().to(portable_device), cache.flatten(0, 1).clone()
    spoil_unseen(cache[:, :, None], counts)
    options = {"kv_lengths": integers(lengths, portable_device), "cache_leftpad": integers(pads, portable_device)}
    attend = internal(kernel, "_route.latent").attend_unpaged
    judge(attend(q, cache, value_dim=16, scale=0.3, **options), q, rows, counts, scale=0.3)
    options |= {"q_rope": q[..., 16:], "cache_rope": cache[..., 16:].contiguous()}
    judge(attend(q[..., :16], cache[..., :16], value_dim=16, scale=0.3, **options), q, rows, counts, scale=0.3)


def test_lists_into_a_cache_of_two_tensors(kernel, portable_device):
    """transformers keeps a row's two parts apart."""
    records = internal(kernel, "_call.latent")
    q, rows = torch.randn(3, 5, 24, device=portable_device), torch.randn(50, 24, device=portable_device)
    indices = random_lists(portable_device, (3, 20), 50)
    parts = {"q_rope": q[..., 16:], "cache_rope": rows[:, 16:].contiguous()}
    tensors = records.LatentTensors(q=q[..., :16], cache=rows[:, :16], indices=indices, **parts)
    out, _, _ = internal(kernel, "_route.latent_calls").forward(tensors, records.LatentOptions(0.3, value_dim=16))
    judge(out, q, rows, listed_counts(indices, 50), scale=0.3)


@pytest.mark.parametrize("heads", [16, 64])
def test_rows_past_four_gigabytes(kernel, gpu_path, heads):
    pages = 2**31 // (64 * 576) + 50
    if torch.cuda.mem_get_info()[0] < pages * 64 * 576 * 2.5:
        pytest.skip("needs 5 GB of free GPU memory")
    case = make_paged("cuda", [1, 1], [300, 70], heads=heads)
    far = case.cache.new_empty(pages, 64, 1, 576)
    skipped = pages - len(case.cache)
    far[skipped:] = case.cache
    case.cache, case.table = far, torch.where(case.table < 0, -1, case.table + skipped)
    out, lse = case.decode(kernel)
    case.judge(out, lse)
    indices = case.counts.float().argsort(descending=True)[:, :70]
    counts = listed_counts(indices, len(case.rows))
    out = kernel.sparse_attention(case.q, far.view(-1, 576), (indices + skipped * 64).int())
    judge(out, case.q, case.rows, counts)
