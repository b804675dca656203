"""`flash_attn_with_kvcache`, against a model that goes row by row."""

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import assert_right_flash, assert_same_bits, capture, flip, paginate, random_qkv


def rotated(x, positions, cos, sin, interleaved):
    """As a product of complex numbers, in fp64. `x` is `[tokens, heads, dim]`."""
    pairs, x = cos.shape[1], x.double()
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    product = torch.complex(x[..., first], x[..., second]) * turn
    x[..., first], x[..., second] = product.real, product.imag
    return x


@pytest.mark.parametrize("shard", range(4))
def test_any_step(kernel, device, shard):
    @seed(shard)
    @settings(max_examples=4 if device == "cuda" else 8)  # On the GPU, each one compiles.
    @given(st.data())
    def run(data):
        def draw_rows(low, high):
            return torch.tensor(data.draw(st.lists(st.integers(low, high), min_size=3, max_size=3)), device=device)

        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        queries, page_size = data.draw(st.sampled_from([1, 3, 30])), data.draw(st.sampled_from([0, 1, 2, 16, 128]))
        new, dim = data.draw(st.sampled_from([0, queries, queries, 5])), data.draw(st.sampled_from([24, 64]))
        q, k, v = map(flip, random_qkv(device, 4, 6, 2, queries, 256, dim, torch.float16))
        q, lengths, fresh = q[:3], draw_rows(0, 220), torch.randn(2, 3, new, 2, dim, device=device).half()
        rows = torch.randperm(4, device=device)[:3] if data.draw(st.booleans()) else None
        if rows is None:
            k, v = k[:3], v[:3]
        leftpad = draw_rows(0, 40).minimum(lengths) if data.draw(st.booleans()) else None
        pairs, interleaved = data.draw(st.sampled_from([0, 3, dim // 2])) * bool(new), data.draw(st.booleans())
        # Quarter turns are exact, so the rotated q is known to the bit.
        angle = torch.randint(4, (256, pairs), device=device) * torch.pi / 2
        cos, sin = angle.cos().round().half(), angle.sin().round().half()
        causal, window = data.draw(st.booleans()), data.draw(st.sampled_from([(-1, -1), (50, 1)]))
        held = range(3) if rows is None else rows.tolist()
        for i, at in enumerate(held):
            for cache in (k, v):
                cache[at, lengths[i] :] = cache[at, : 0 if leftpad is None else leftpad[i]] = torch.nan

        caches, table = paginate([k, v], page_size) if page_size else ([k.clone(), v.clone()], None)
        splits = data.draw(st.sampled_from([0, 0, 1, 3]))
        result = kernel.flash_attn_with_kvcache(
            q, *caches, *(fresh if new else (None, None)), *((cos, sin) if pairs else (None, None)), lengths, rows,
            leftpad, table, None, causal, window, 0.0, interleaved, None, splits, True,
        )  # fmt: skip
        for i, at in enumerate(held):
            start, end = 0 if leftpad is None else int(leftpad[i]), int(lengths[i])
            steps = end + torch.arange(queries) * (causal or window != (-1, -1))
            k[at, end : end + new] = rotated(fresh[0, i], end + torch.arange(new), cos, sin, interleaved)
            v[at, end : end + new] = fresh[1, i]
            alone = (
                rotated(q[i], steps, cos, sin, interleaved).half(),
                k[at, start : end + new],
                v[at, start : end + new],
            )
            got = [x[i : i + 1] for x in result]
            assert_right_flash(got, *(x[None] for x in alone), is_causal=causal, window_size=window)
        stored = [cache[table.long()].flatten(1, 2) for cache in caches] if page_size else caches
        torch.testing.assert_close(stored, [k, v], rtol=0, atol=0, equal_nan=True)

    run()


@pytest.mark.parametrize(("interleaved", "dim"), [(False, 32), (True, 32), (True, 21)])
def test_rotary_at_any_angle(kernel, device, interleaved, dim):
    q, k, v = map(flip, random_qkv(device, queries=4, keys=4, dim=dim, dtype=torch.float32))
    angle, caches = torch.rand(12, 20, device=device)[:, ::2] * 6, torch.randn(2, 1, 12, 2, dim, device=device)
    angles, positions, before = torch.stack([angle.cos(), angle.sin()], -1).unbind(-1), torch.arange(8, 12), q.clone()
    options = {"causal": True, "rotary_interleaved": interleaved, "return_softmax_lse": True}
    result = kernel.flash_attn_with_kvcache(q, *caches, k, v, *angles, 8, **options)
    torch.testing.assert_close(caches[0, 0, 8:], rotated(k[0], positions, *angles, interleaved).float())
    assert_right_flash(result, rotated(q[0], positions, *angles, interleaved)[None].float(), *caches)
    assert_same_bits(q, before)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("absent", [-1, 2**31 - 1])
def test_a_missing_page_is_never_followed(kernel, device, queries, absent):
    """The pool is a view, so that a page before it exists, and holds NaN."""
    q, k, v = map(flip, random_qkv(device, queries=queries, keys=320, dim=16))
    pools = [torch.cat([x[0, :16] * torch.nan, x[0]]).view(21, 16, 2, 16)[1:] for x in (k, v)]
    table = torch.arange(24, device=device, dtype=torch.int32)[None]
    table[0, 20:] = table[0, 3] = absent
    kept = [torch.cat([x[:, :48], x[:, 64:]], 1) for x in (k, v)]
    for length in (320, 384, None):
        result = kernel.flash_attn_with_kvcache(
            q, *pools, cache_seqlens=length, block_table=table, return_softmax_lse=True
        )
        assert_right_flash(result, q, *kept, is_causal=False)


def test_a_reused_row_hides_the_previous_request(kernel, device):
    q, k, v = map(flip, random_qkv(device, queries=3, keys=3, dim=16))
    caches = torch.full((2, 1, 64, 2, 16), torch.nan, device=device, dtype=q.dtype)
    result = kernel.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, causal=True, return_softmax_lse=True)
    assert_right_flash(result, q, k, v)


def test_a_pool_may_grow_from_one_page(kernel, device):
    q, k, v = map(flip, random_qkv(device, keys=12, dim=16))
    pools, table = [x[0].view(3, 4, 2, 16) for x in (k, v)], torch.arange(3, device=device)[None]
    for pages in (1, 3, 2):
        result = kernel.flash_attn_with_kvcache(
            q, *(x[:pages] for x in pools), block_table=table, return_softmax_lse=True
        )
        assert_right_flash(result, q, k[:, : 4 * pages], v[:, : 4 * pages])


@pytest.mark.gpu
def test_one_graph_generates(kernel):
    q, k, v = map(flip, random_qkv("cuda", 5, 32, 8, 1, 4096, 128))
    (pools, table), angles = paginate([k, v], 16), torch.rand(2, 4096, 64, device="cuda")
    lengths, new = torch.tensor([0, 15, 3000, 511, 4090], device="cuda"), torch.zeros_like(q[:, :, :8])
    copies = [pool.clone() for pool in pools]

    def step(caches):
        return kernel.flash_attn_with_kvcache(q, *caches, new, -new, *angles, lengths, block_table=table, causal=True)

    step(copies)
    graph, out = capture(lambda: step(pools))
    for _ in range(10):
        new.normal_()
        graph.replay()
        fits = lengths < 4096
        assert_same_bits(out[fits], step(copies)[fits])
        assert out[~fits].isnan().all()
        lengths += 1


@pytest.mark.gpu
def test_pages_past_32_bits(kernel):
    q, k, v = map(flip, random_qkv("cuda", keys=16, dim=128))
    pool, table = (
        torch.empty(2**19 + 2, 16, 2, 128, device="cuda", dtype=q.dtype),
        torch.tensor([[2**19]], device="cuda"),
    )
    options = {"cache_seqlens": 0, "block_table": table.int(), "return_softmax_lse": True}
    assert_right_flash(
        kernel.flash_attn_with_kvcache(q, pool[:-1], pool[1:], k, v, **options), q, k, v, is_causal=False
    )


@pytest.mark.parametrize(("length", "row", "new"), [(1000, -1, 1), (1000, 7, 1), (1024, 1, 160)])
def test_a_row_without_keys_in_reach_reads_nothing_around_the_table(kernel, interpreter, monkeypatch, length, row, new):
    from triton.runtime.interpreter import InterpreterBuilder

    surrounded, load, read = torch.zeros(40, dtype=torch.int32), InterpreterBuilder.create_masked_load, set()
    monkeypatch.setattr(
        InterpreterBuilder,
        "create_masked_load",
        lambda self, pointers, mask, *rest: (
            read.update(pointers.data[mask.data != 0].tolist()) or load(self, pointers, mask, *rest)
        ),
    )
    q, k, v = map(flip, random_qkv("cpu", heads=1, kv_heads=1, queries=1, keys=256, dim=16))
    options = {
        "block_table": surrounded[16:24].view(2, 4),
        "cache_batch_idx": torch.tensor([row]),
        "window_size": (16, 0),
    }
    lengths = torch.tensor([length])
    out = kernel.flash_attn_with_kvcache(q, k, v, k[:, :new], v[:, :new], cache_seqlens=lengths, **options)
    assert (out == 0).all() if row < 0 else out.isnan().all()
    assert read and not read & {surrounded[i:].data_ptr() for i in (*range(16), *range(24, 40))}


def test_a_cache_for_a_larger_batch(kernel, device):
    q, k, v = map(flip, random_qkv(device, batch=2, keys=1, dim=16))
    caches = torch.zeros(2, 5, 4, 2, 16, device=device, dtype=q.dtype)
    assert_right_flash(
        kernel.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True), q, k, v
    )
    assert caches.any(-1).any(-1).nonzero().tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]]
