"""ResidentCache with pages: what it reads, and that it is exact over that."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from resident import assert_attends_right, make, tokens_read
from support import DTYPES, assert_right, assert_same_bits, random_qkv, shifted

SMALL = {"budget": 100, "sink_tokens": 4, "recent_tokens": 20}


@pytest.fixture
def device(portable_device):
    return portable_device


@pytest.mark.kernels_ci
def test_the_defaults_at_once(kernel, device):
    q, k, v = random_qkv(device, 1, 8, 2, 1, 900, 128)
    cache = make(kernel, k, 1000, budget=256, offload=True)
    cache.append(k, v)
    assert_attends_right(cache, 3 * q, k, v)


def test_any_history(kernel, device, request):
    @settings(max_examples=6 if "interpreter" in request.node.name else 40)
    @given(st.data())
    def check(data):
        size = data.draw(st.sampled_from([4, 16, 32] if device == "cuda" else [4, 8, 16, 32, 64, 128]))
        sinks, recent, spare = (data.draw(st.integers(*span)) for span in ((0, 70), (1, 70), (size, 3 * size)))
        chunks = data.draw(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=3))
        q, k, v = random_qkv(device, 2, 2, 1, 1, 900, 32, torch.float32)
        options = {"sink_tokens": sinks, "recent_tokens": recent, "page_size": size}
        longest = max(1, *map(sum, zip(*chunks, strict=True)))
        cache = make(kernel, k, longest, budget=sinks + recent + spare, offload=data.draw(st.booleans()), **options)
        lengths = [0, 0]
        for counts in chunks:
            new = torch.full((2, 2, 1, max(counts), 32), torch.nan, device=device)
            for row, count in enumerate(counts):
                new[:, row, :, :count] = torch.stack([k, v])[:, row, :, lengths[row] : lengths[row] + count]
                lengths[row] += count
            cache.append(*new, torch.tensor(counts, device=device))
            assert_attends_right(cache, 3 * torch.randn_like(q), k, v, lengths)

    check()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "page_size"),
    [
        (2, 2, 8, torch.float16, 16),
        (9, 3, 64, torch.float32, 8),
        (5, 1, 80, torch.bfloat16, 64),
        (7, 1, 96, torch.float16, 4),
        (64, 1, 64, torch.bfloat16, 128),
        (6, 1, 256, torch.bfloat16, 256),
    ],
)
def test_shapes(kernel, device, heads, kv_heads, dim, dtype, page_size):
    q, k, v = random_qkv(device, 1, heads, kv_heads, 1, 100 + 6 * page_size, dim, dtype)
    cache = make(kernel, k, k.shape[2], budget=40 + 3 * page_size, page_size=page_size, sink_tokens=3, recent_tokens=9)
    cache.append(k, v)
    assert_attends_right(cache, 3 * q, k, v)


@pytest.mark.parametrize("options", [{"scale": -0.4}, {"scale": 0.0}, {"softcap": 2.0}])
def test_options(kernel, device, options):
    q, k, v = random_qkv(device, keys=400)
    cache = make(kernel, k, 400, **SMALL)
    cache.append(k, v)
    assert_attends_right(cache, q, k, v, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("budget", [150, 151, 10**12])
def test_a_budget_that_covers_everything_is_dense(kernel, device, dtype, budget):
    q, k, v = random_qkv(device, 1, 2, 1, 150, 150, 32, dtype)
    cache = make(kernel, k, 150 if budget > 200 else 200, budget=budget, sink_tokens=5, recent_tokens=7)
    outs = [cache.step(*parts) for parts in zip(*(x.split([100, 1, 0, 49], 2) for x in (q, k, v)), strict=True)]
    assert_right(torch.cat(outs, 2), q, k, v)
    assert_right(cache.attend(q[:, :, -20:], return_lse=True), q[:, :, -20:], k, v)


@pytest.mark.parametrize("depth", [4, 19, 20, 333, 675, 676])
@pytest.mark.parametrize("size", [2.0**-12, 1.0, 2.0**20])
def test_a_needle_is_found_at_any_depth_by_one_head_of_a_group(kernel, device, depth, size):
    q, k, v = random_qkv(device, 1, 4, 1, 1, 700)
    k[0, 0, depth] = 3 * q[0, 2, 0]
    cache = make(kernel, k, 700, budget=64, sink_tokens=4, recent_tokens=20)
    cache.append(k * size, v)
    torch.testing.assert_close(cache.attend(q, scale=0.125 / size)[0, 2, 0], v[0, 0, depth], atol=0.02, rtol=0)


def test_equal_pages_give_way_to_later_ones(kernel, device):
    q, k, v = random_qkv(device, keys=404)
    cache = make(kernel, k, 500, **SMALL)
    cache.append(k, v)
    cache.attend(q * 0)
    assert tokens_read(cache, 0, 1).tolist() == [*range(4), *range(308, 404)]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
def test_a_bad_key_spoils_only_its_own_head(kernel, device, poison):
    q, k, v = random_qkv(device, keys=404)
    caches = [make(kernel, k, 500, **SMALL, offload=True) for _ in range(2)]
    caches[0].append(k, v)
    k[0, 0, 50] = poison
    caches[1].append(k, v)
    clean, spoilt = (cache.attend(q) for cache in caches)
    assert_same_bits(spoilt[:, 2:], clean[:, 2:])
    assert len(tokens_read(caches[1], 0, 0).unique()) == 100


def test_drafts_share_a_choice_and_are_causal(kernel, device):
    q, k, v = random_qkv(device, 2, 6, 2, 7, 300)
    cache = make(kernel, k, 300, **SMALL)
    cache.append(k, v)
    assert_attends_right(cache, 3 * q, k, v)


def test_a_chunk_is_its_tokens_one_by_one(kernel, device):
    q, k, v = random_qkv(device, 1, 2, 1, 58, 58, 16, torch.float32)
    options = {"budget": 50, "sink_tokens": 2, "recent_tokens": 3, "page_size": 4}
    whole, single = (make(kernel, k, 58, **options) for _ in range(2))
    out = whole.step(q, k, v)
    assert_right(out[:, :, :50].contiguous(), *(x[:, :, :50] for x in (q, k, v)))
    single.append(k[:, :, :50], v[:, :, :50])
    for t in range(50, 58):
        single.append(k[:, :, t : t + 1], v[:, :, t : t + 1])
        expected = assert_attends_right(single, q[:, :, t : t + 1], k[:, :, : t + 1], v[:, :, : t + 1])
        assert_same_bits(out[:, :, t : t + 1], expected)


@pytest.mark.parametrize("offload", [False, True])
def test_prefill_is_dense_and_ignores_padding(kernel, device, offload):
    q, k, v = random_qkv(device, 2, 2, 1, 190, 190, 32)
    cache, lengths = make(kernel, k, 190, **SMALL, offload=offload), [0, 0]
    for counts in ([120, 3], [0, 40], [70, 9]):
        new = [x.new_full((2, x.shape[1], max(counts), 32), torch.nan) for x in (q, k, v)]
        for row, count in enumerate(counts):
            for part, x in zip(new, (q, k, v), strict=True):
                part[row, :, :count] = x[row, :, lengths[row] : lengths[row] + count]
            lengths[row] += count
        out, lse = cache.prefill(*new, torch.tensor(counts, device=device), return_lse=True)
        for row, count in enumerate(counts):
            assert not out[row, :, count:].any() and (lse[row, :, count:] == -torch.inf).all()
            if count:
                real, history = (slice(row, row + 1), slice(None), slice(count)), (slice(None), slice(lengths[row]))
                assert_right(
                    (out[real].contiguous(), lse[real]), new[0][real], *(x[row][history][None] for x in (k, v))
                )
    assert_attends_right(cache, q[:, :, :1], k, v, lengths)


def test_offload_changes_no_bit_and_fetches_only_what_is_missing(kernel, triton_device):
    q, k, v = random_qkv(triton_device, 1, 2, 2, 12, 700, 32)
    plain, offloaded = (make(kernel, k, 700, **SMALL, offload=offload) for offload in (False, True))
    pool, start = offloaded._state.pool, 0
    for number, stop in enumerate([500, 501, 501, 515, 516, 517, 563, 564, 565, 690, 699, 700]):
        for cache in (plain, offloaded):
            cache.append(k[:, :, start:stop], v[:, :, start:stop])
        query, before, start = 3 * q[:, :, number : number + 1], pool.frame_pages.clone(), stop
        assert_same_bits(offloaded.attend(query), plain.attend(query))
        for head in range(2):
            pages = ((tokens_read(offloaded, 0, head) + 12) // 16).unique() + head * pool.page_frames.shape[1]
            assert pool.fetched[head] == (~torch.isin(pages, before)).sum()
    assert_same_bits(offloaded.attend(query), plain.attend(query))
    assert not pool.fetched.any()
    assert pool.keys.shape[1] <= 2 * (100 + 2 * 16)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("rows", [[1], 1, torch.tensor([1]), torch.tensor([False, True])])
def test_a_reused_row_shows_nothing_of_the_request_before(kernel, device, offload, rows):
    q, k, v = random_qkv(device, 2, 2, 1, 1, 300, 16)
    cache, first = make(kernel, k, 300, **SMALL, offload=offload), torch.stack([k, v])
    first[:, 1] = torch.nan
    cache.append(*first)
    cache.attend(q)
    cache.reset(rows)
    assert_attends_right(cache, q, k, v, [300, 0])
    cache.append(k, v, torch.tensor([-5, 217], device=device))
    assert_attends_right(cache, q, k, v, [300, 217])


def test_any_strides(kernel, device):
    q, k, v = random_qkv(device, keys=200, dim=32)
    caches = [make(kernel, k, 200, **SMALL) for _ in range(2)]
    caches[0].append(k, v)
    caches[1].append(shifted(k), v.mT.contiguous().mT, torch.full((4,), 999, device=device, dtype=torch.int16)[::4])
    assert_same_bits(caches[1].attend(q), caches[0].attend(q))
    assert_attends_right(caches[1], shifted(q), k, v)


def test_a_copy_goes_its_own_way(kernel, device):
    q, k, v = random_qkv(device, keys=260, dim=16)
    cache = make(kernel, k, 260, **SMALL, offload=True)
    cache.append(k[:, :, :200], v[:, :, :200])
    before, twin = cache.attend(q), copy.deepcopy(cache)
    twin.append(k[:, :, 200:], v[:, :, 200:])
    assert_attends_right(twin, q, k, v)
    assert_same_bits(cache.attend(q), before)
    with pytest.raises(ValueError, match="max_tokens"):
        twin.append(k[:, :, :1], v[:, :, :1])


@pytest.mark.parametrize("budget", [24, 100])
@pytest.mark.parametrize("shape", [(0, 4, 2, 3, 3), (2, 0, 2, 3, 3), (2, 4, 2, 0, 0)])
def test_nothing_to_do(kernel, device, budget, shape):
    q, k, v = random_qkv(device, *shape)
    cache = make(kernel, k, 200, **SMALL | {"budget": budget}, offload=True)
    assert cache.step(q, k, v).shape == cache.prefill(q, k, v).shape == cache.attend(q).shape == q.shape
    assert cache.lengths.tolist() == [2 * k.shape[2]] * len(k)
