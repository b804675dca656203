"""Cases whose right value is known without the reference."""

import math

import pytest
import torch
from support import DTYPES, assert_same_bits, check, force_schedule, index_qkv, random_qkv, reference

pytestmark = pytest.mark.kernels_ci

# queries, keys, options, the mean visible index of each query
MASKS = [
    (1, 10, {"sliding_window": 4}, [7.5]),
    (1, 10, {"sliding_window": 1}, [9]),
    (1, 10, {"sliding_window": 10**12}, [4.5]),
    (2, 5, {}, [1.5, 2]),
    (3, 10, {"sliding_window": 4}, [5.5, 6.5, 7.5]),
    (1, 10, {"sliding_window": 4, "sink_tokens": 2}, [31 / 6]),
    (1, 5, {"sliding_window": 4, "sink_tokens": 2}, [2]),
    (3, 3, {"sliding_window": 1, "sink_tokens": 8}, [0, 0.5, 1]),
    (2, 5, {"sink_tokens": 2}, [1.5, 2]),
    (2, 5, {"is_causal": False}, [2, 2]),
    (5, 3, {"is_causal": False}, [1] * 5),
    (5, 5, {"is_causal": False, "sliding_window": 2}, [0.5, 1, 2, 3, 3.5]),
    (5, 5, {"is_causal": False, "sliding_window": 1, "sink_tokens": 3}, [1, 1, 1, 1.5, 1.75]),
]


@pytest.mark.parametrize(("queries", "keys", "options", "means"), MASKS)
def test_visible_keys(kernel, device, queries, keys, options, means):
    qkv = index_qkv(device, queries, keys)
    assert kernel.hydra(*qkv, **options)[0, 0, :, 0].tolist() == pytest.approx(means, rel=1e-6)
    assert reference(*qkv, **options)[0][0, 0, :, 0].tolist() == pytest.approx(means, rel=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
def test_window_of_one_returns_the_tokens_own_value(kernel, device, dtype):
    q, k, v = random_qkv(device, heads=2, queries=70, keys=70, dtype=dtype)
    assert_same_bits(kernel.hydra(q, k, v, sliding_window=1), v)


def test_queries_before_the_first_key_get_zeros(kernel, device):
    q, k, v = index_qkv(device, 4, 2)
    out, lse = kernel.hydra(q, k, v + 1, return_lse=True)
    assert out[0, 0, :, 0].tolist() == [0, 0, 1, 1.5]
    assert lse[0, 0].tolist() == pytest.approx([-math.inf, -math.inf, 0, math.log(2)])


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("queries", "capacity", "length"), [(1, 128, 33), (3, 128, 33), (100, 640, 401)])
@pytest.mark.parametrize("window", [None, 8, 200])
def test_unused_and_evicted_slots_are_never_used(kernel, device, poison, queries, capacity, length, window):
    q, k, v = random_qkv(device, queries=queries, keys=capacity)
    slot = torch.arange(capacity, device=device)[:, None]
    unused = (slot >= length) | ((slot >= 2) & (slot <= length - queries - (window or capacity)))
    options = {"kv_lengths": torch.tensor([length], device=device), "sliding_window": window, "sink_tokens": 2}
    clean, dirty = (kernel.hydra(q, k.masked_fill(unused, x), v.masked_fill(unused, x), **options) for x in (0, poison))
    assert_same_bits(dirty, clean)


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_visible_key_stays_visible(kernel, device, queries):
    q, k, v = random_qkv(device, queries=queries, keys=300)
    k[0, 0, 7, 3] = math.nan
    out = kernel.hydra(q, k, v)
    assert out[0, :2].isnan().all()
    assert out[0, 2:].isfinite().all()


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("capacity", [16, 300])
def test_an_empty_sequence_is_written_as_zeros(kernel, device, with_sinks, capacity):
    q, k, v = random_qkv(device, batch=4, keys=capacity)
    sinks = torch.randn(4, device=device) if with_sinks else None
    options = {"kv_lengths": torch.tensor([5, 9, 7, 0], device=device), "sink_logits": sinks}
    torch.full_like(q, math.nan)  # The allocator hands this block out next.
    out, lse = kernel.hydra(q, k, v, return_lse=True, **options)
    assert (out[3] == 0).all()
    assert lse[3, :, 0].tolist() == (sinks.tolist() if with_sinks else [-math.inf] * 4)
    check(kernel, q, k, v, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("queries", [1, 40])
def test_lengths_are_clamped_to_the_cache(kernel, device, dtype, queries):
    q, k, v = random_qkv(device, batch=5, queries=queries, keys=200)
    k, v = (torch.nn.functional.pad(x, (0, 0, 300, 300), value=math.nan)[:, :, 300:500] for x in (k, v))
    limits = torch.iinfo(dtype)
    wild = torch.tensor([-1, 201, limits.min, limits.max, min(2**32 + 5, limits.max)], dtype=dtype, device=device)
    clamped = torch.tensor([0, 200, 0, 200, 200], dtype=dtype, device=device)
    assert_same_bits(kernel.hydra(q, k, v, kv_lengths=wild), kernel.hydra(q, k, v, kv_lengths=clamped))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_lengths(kernel, device, dtype):
    lengths = torch.tensor([100, 3], dtype=dtype, device=device)
    check(kernel, *random_qkv(device, batch=2, keys=300), kv_lengths=lengths)


@pytest.mark.parametrize(("queries", "keys", "window"), [(256, 256, 4), (1, 1000, 4), (1, 1000, None)])
@pytest.mark.parametrize("score", [0.0, -2e6, 3e12])
def test_extreme_scores_and_wholly_masked_tiles(kernel, device, queries, keys, window, score):
    q, k, v = index_qkv(device, queries, keys)
    q[..., 0], k[..., 0] = score, 1.0
    last = torch.arange(keys - queries, keys, device=device)
    first = (last - (window or keys) + 1).clamp(min=0)
    torch.testing.assert_close(kernel.hydra(q, k, v, scale=1.0, sliding_window=window)[0, 0, :, 0], (first + last) / 2)


@pytest.mark.parametrize("splits", [1, 2, 3, 40])
@pytest.mark.parametrize(("sink", "expected"), [(0.0, 0.75), (-math.inf, 1.0), (200.0, 0.0), (math.log(9), 0.25)])
def test_sink_logit_enters_the_denominator_once(kernel, device, monkeypatch, splits, sink, expected):
    force_schedule(kernel, monkeypatch, splits=splits)
    q, k, v = index_qkv(device, 1, 64)
    options = {"kv_lengths": torch.tensor([3], device=device), "scale": 7.0, "softcap": 0.5}
    out, lse = kernel.hydra(
        q, k, v * 0 + 1, sink_logits=torch.tensor([sink], device=device), return_lse=True, **options
    )
    assert out.flatten().tolist() == pytest.approx([expected] * 16, abs=1e-6)
    assert lse.item() == pytest.approx(math.log(3 + math.exp(sink)), rel=1e-6)


@pytest.mark.parametrize("ratio", [1, 3, 5, 6, 7, 16, 64])
@pytest.mark.parametrize("queries", [1, 3])
def test_each_head_reads_its_kv_head(kernel, device, ratio, queries):
    q, k, v = random_qkv(device, heads=3 * ratio, kv_heads=3, queries=queries, keys=20)
    v[:] = torch.tensor([1, 2, 4], device=device)[:, None, None]
    assert kernel.hydra(q, k, v)[0, :, -1, 0].tolist() == pytest.approx(
        [2 ** (h // ratio) for h in range(3 * ratio)], rel=1e-2
    )
    check(kernel, q, k, torch.randn_like(v))


@pytest.mark.parametrize("queries", [1, 40])
def test_fp16_dot_products_may_exceed_fp16(kernel, device, queries):
    q, k, v = random_qkv(device, queries=queries, keys=600, dim=128, dtype=torch.float16)
    out = kernel.hydra(q.fill_(200), k.fill_(200), v.fill_(60000))
    assert (out == 60000).all()


@pytest.mark.parametrize("chunk", [1, 8, 13])
def test_any_chunking_equals_one_prefill(kernel, device, chunk):
    q, k, v = index_qkv(device, 26, 26)
    ends = range(chunk, 26 + chunk, chunk)
    steps = [kernel.hydra(q[:, :, n - chunk : n], k[:, :, :n], v[:, :, :n], sliding_window=4) for n in ends]
    assert torch.cat(steps, 2)[0, 0, :, 0].tolist() == pytest.approx([(max(i - 3, 0) + i) / 2 for i in range(26)])


@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}, {"heads": 0}, {"keys": 0}, {"keys": 0, "queries": 99}])
def test_empty_dims(kernel, device, empty):
    q, k, v = random_qkv(device, **empty)
    out, lse = kernel.hydra(q, k, v, return_lse=True)
    assert_same_bits(out, torch.zeros_like(q))
    assert_same_bits(lse, torch.full(q.shape[:3], -math.inf, device=device))
