"""ResidentCache with no room for older pages."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from resident import make
from support import assert_right, assert_same_bits, index_qkv, random_qkv


def ring(kernel, k, sinks, recent):
    return make(kernel, k, None, budget=sinks + recent, sink_tokens=sinks, recent_tokens=recent)


def test_rows_wrap_at_their_own_boundaries(kernel, device):
    q, k, v = index_qkv(device, 1, 17, batch=5)
    at_once, one_by_one, lengths = ring(kernel, k, 0, 8), ring(kernel, k, 0, 8), torch.tensor([7, 8, 9, 16, 17])
    at_once.append(k, v, lengths.to(device))
    for t in range(17):
        one_by_one.append(k[:, :, t : t + 1], v[:, :, t : t + 1], (lengths - t).to(device))
    for cache in (at_once, one_by_one):
        assert cache.attend(q)[:, 0, 0, 0].tolist() == pytest.approx([3, 3.5, 4.5, 11.5, 12.5])


def test_a_chunk_sees_the_history_that_it_overwrites(kernel, device):
    q, k, v = index_qkv(device, 16, 16)
    cache = ring(kernel, k, 0, 4)
    out = torch.cat([cache.step(*(x[:, :, at : at + 8] for x in (q, k, v))) for at in (0, 8)], 2)
    assert out[0, 0, :, 0].tolist() == pytest.approx([0, 0.5, 1, *(t - 1.5 for t in range(3, 16))])


def test_pinned_tokens_are_seen_once(kernel, device):
    q, k, v = index_qkv(device, 10, 10)
    cache = ring(kernel, k, 2, 4)
    out = [cache.step(*(x[:, :, t : t + 1] for x in (q, k, v)))[0, 0, 0, 0].item() for t in range(10)]
    assert (out[4], out[9]) == pytest.approx((2, 31 / 6))


def test_any_chunking_equals_one_prefill(kernel, device):
    @settings(max_examples=10)
    @given(st.integers(0, 9), st.integers(1, 70), st.lists(st.just(1) | st.integers(1, 90), min_size=2, max_size=4))
    def check(sinks, recent, chunks):
        q, k, v = random_qkv(device, 1, 2, 1, sum(chunks), sum(chunks), 16)
        cache = ring(kernel, k, sinks, recent)
        outs = [cache.step(*parts) for parts in zip(*(x.split(chunks, 2) for x in (q, k, v)), strict=True)]
        assert_right(torch.cat(outs, 2), q, k, v, sliding_window=recent, sink_tokens=sinks)

    check()


def test_padding_is_not_wrapped_over_real_tokens_nor_a_request_shown_to_the_next(kernel, device):
    q, k, v = index_qkv(device, 1, 40, batch=2)
    cache = ring(kernel, k, 1, 7)
    cache.append(k * torch.nan, v * torch.nan)
    cache.reset()
    k[0, :, 3:] = v[0, :, 3:] = torch.nan
    cache.append(k, v, torch.tensor([3, 40], device=device))
    assert cache.attend(q)[:, 0, 0, 0].tolist() == pytest.approx([1, 7 * 36 / 8])


def test_drafts_see_what_the_ring_holds_in_order(kernel, device):
    q, k, v = random_qkv(device, queries=3, keys=30)
    cache, held = ring(kernel, k, 2, 8), [0, 1, *range(22, 30)]
    cache.append(k, v)
    assert_right(cache.attend(q), q, k[:, :, held], v[:, :, held])
    assert cache.tokens_read().tolist() == [[held, held]]


def test_a_budget_with_no_room_for_a_page_widens_the_window(kernel, device):
    q, k, v = random_qkv(device, queries=40, keys=40)
    cache = make(kernel, k, 40, budget=25, sink_tokens=2, recent_tokens=8)
    assert_right(cache.step(q, k, v), q, k, v, sliding_window=23, sink_tokens=2)


def test_it_runs_past_32_bits_in_constant_memory(kernel, device):
    q, k, v = random_qkv(device, queries=30, keys=30)
    young, old, outs = ring(kernel, k, 2, 6), ring(kernel, k, 2, 6), []
    for cache, skipped in ((young, 0), (old, (2**32 - 12) // 6 * 6)):
        cache.append(k[:, :, :8], v[:, :, :8])
        cache.lengths.add_(skipped)
        parts = zip(*(x[:, :, 8:].split([1, 20, 1], 2) for x in (q, k, v)), strict=True)
        outs.append(torch.cat([cache.step(*part) for part in parts], 2))
    assert_same_bits(outs[1], outs[0])
    assert old.lengths.item() > 2**32
    assert old._state.keys.shape[2] == 8
