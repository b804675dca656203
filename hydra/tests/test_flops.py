"""What torch's counter of FLOPs says of attention."""

from pathlib import Path

import torch
from common.loading import load_copy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flip, random_qkv, reference
from torch.utils.flop_counter import FlopCounterMode


def count(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


def visible_pairs(queries, keys, **options):
    """With scores of 0, the softmax's denominator is the number of keys that a query sees."""
    q, k, v = random_qkv("cpu", heads=1, kv_heads=1, queries=queries, keys=keys, dim=1)
    return int(reference(q * 0, k, v, **options)[1].exp().round().sum())


@settings(max_examples=100)
@given(
    queries=st.integers(1, 30),
    keys=st.integers(1, 30),
    is_causal=st.booleans(),
    window=st.none() | st.integers(1, 12),
    sinks=st.integers(0, 8),
    chunk=st.just(0) | st.integers(1, 12),
)
def test_the_pairs_of_the_dense_mask_count(kernel, queries, keys, is_causal, window, sinks, chunk):
    options = {"is_causal": is_causal, "sliding_window": window, "attention_chunk": chunk}
    options["sink_tokens"] = sinks if window and not chunk else 0
    q, k, v = random_qkv("meta", batch=3, heads=4, queries=queries, keys=keys, dim=16, v_dim=32)
    pairs = 3 * 4 * visible_pairs(queries, keys, **options)
    assert count(kernel.hydra, q, k, v, **options) == 2 * pairs * (16 + 32)
    out = kernel.hydra(q.requires_grad_(), k, v, **options)
    assert count(out.sum().backward) == 2 * pairs * (3 * 16 + 2 * 32)


def test_calls_count_on_every_backend(kernel, device):
    q, k, v = random_qkv(device)
    assert count(kernel.hydra, q, k, v) == 4 * 200 * 4 * 64
    assert count(kernel.hydra, q, k, v, out=torch.empty_like(q)) == 4 * 200 * 4 * 64


def test_lengths_on_the_device_are_not_read(kernel):
    def integers(*shape):
        return torch.empty(shape, dtype=torch.int32, device="meta")

    per_pair = 4 * 4 * 64
    q, k, v = map(flip, random_qkv("meta", batch=3, queries=2, keys=16))
    appended = count(kernel.flash_attn_with_kvcache, q, k, v, k[:, :2], v[:, :2], cache_seqlens=integers(3))
    assert appended == per_pair * 3 * 2 * 16
    paged = count(kernel.flash_attn_with_kvcache, q, k, v, cache_seqlens=integers(3), block_table=integers(3, 5))
    assert paged == per_pair * 3 * 2 * 5 * 16
    q, k, v = (flip(x)[0] for x in random_qkv("meta", queries=14, keys=14))
    packed = count(kernel.flash_attn_varlen_func, q, k, v, integers(4), integers(4), 14, 14, causal=True)
    assert packed == per_pair * (visible_pairs(4, 4) + 2 * visible_pairs(5, 5))


def test_packed_sequences_count_with_their_lengths(kernel, device):
    q, k, v = (flip(x)[0] for x in random_qkv(device, queries=16, keys=20))
    offsets_q, offsets_k = torch.tensor([[0, 12, 12, 14], [0, 15, 17, 20]], dtype=torch.int32, device=device)
    packed = count(kernel.flash_attn_varlen_func, q, k, v, offsets_q, offsets_k, 12, 15, causal=True)
    assert packed == 4 * 4 * 64 * (visible_pairs(12, 15) + visible_pairs(2, 3))


def test_counters_that_are_older_than_the_operators(kernel, tmp_path):
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_hydra_counted")
    for counter in [FlopCounterMode(display=False) for _ in range(2)]:
        with counter:
            fresh.hydra(*random_qkv("meta"))
        assert counter.get_total_flops() == 4 * 200 * 4 * 64
