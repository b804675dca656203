"""Batches whose rows differ in length: sharing out their keys, and keeping a row's bits to itself."""

import pytest
import torch
from common.loading import internal, make_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_right,
    assert_same_bits,
    capture,
    check,
    flip,
    force_schedule,
    make_problem,
    paginate,
    random_qkv,
    starts,
)


@pytest.mark.parametrize(("queries", "parts"), [(1, 1), (1, 7), (4, 3), (2, 40)])
def test_any_lengths_in_any_number_of_shares(kernel, triton_device, monkeypatch, queries, parts):
    force_schedule(kernel, monkeypatch, tiles=(16, 32, 4, 3), splits=parts, shares=True)

    @settings(max_examples=60 if triton_device == "cuda" else 6)
    @given(st.lists(st.integers(0, 3) | st.integers(0, 400), min_size=1, max_size=5), st.integers(1, 800))
    def run(lengths, window):
        qkv = random_qkv(triton_device, len(lengths), 6, 2, queries, 400, 16, torch.float16)
        tensors = {"kv_lengths": torch.tensor(lengths), "sink_logits": torch.randn(6)}
        check(
            kernel, *qkv, sliding_window=window, sink_tokens=3, **{k: x.to(triton_device) for k, x in tensors.items()}
        )

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [11, 12, 21, 27, 42, 70])
def test_a_window_too_short_to_share_over_pages(kernel, batch):
    q, k, v = random_qkv("cuda", batch, 32, 8, 1, 1600, 128)
    caches, table = paginate([flip(k), flip(v)], 16)
    lengths = torch.randint(1601, (batch,), device="cuda", dtype=torch.int32)
    out = kernel.flash_attn_with_kvcache(
        flip(q), *caches, cache_seqlens=lengths, block_table=table, causal=True, window_size=(999, 0)
    )
    assert_right(flip(out), q, k, v, kv_lengths=lengths, sliding_window=1000)


def test_more_rows_than_a_block_scans_at_once(kernel, triton_device):
    lengths = torch.randint(3, (260,), device=triton_device)
    lengths[258] = 900
    check(kernel, *random_qkv(triton_device, 260, 2, 1, keys=900, dim=16), kv_lengths=lengths)


@pytest.fixture
def blocks(interpreter, monkeypatch):
    """A list that gets, for each matrix product in the interpreter, the block that makes it."""
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    dot, blocks = InterpreterBuilder.create_dot, []
    monkeypatch.setattr(
        InterpreterBuilder, "create_dot", lambda *a: blocks.append(interpreter_builder.grid_idx) or dot(*a)
    )
    return blocks


def test_one_long_row_is_not_cut_so_finely_that_merging_outlasts_reading(kernel, interpreter, blocks, monkeypatch):
    force_schedule(kernel, monkeypatch, tiles=(16, 128, 1, 3), splits=40, shares=True)
    check(kernel, *random_qkv("cpu", 1, 16, 1, keys=63 * 128, dim=128), kv_lengths=torch.tensor([63 * 128]))
    assert len(set(blocks)) == 8  # A split takes as long to merge as a tile to read, so 8 shares of 8 are the quickest.


def test_no_block_gets_much_more_than_its_share(kernel, interpreter, blocks):
    kernel.hydra(*random_qkv("cpu", 4, 1, 1, keys=16384, dim=16), kv_lengths=torch.tensor([100, 16384, 0, 200]))
    multiprocessors = 16
    assert max(map(blocks.count, set(blocks))) <= 1.2 * len(blocks) / multiprocessors


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "queries", "dim"), [(32, 8, 1, 128), (32, 8, 4, 64), (16, 1, 1, 256)])
def test_one_graph_serves_any_lengths(kernel, heads, kv_heads, queries, dim):
    qkv, lengths = random_qkv("cuda", 12, heads, kv_heads, queries, 9000, dim), torch.zeros(12, device="cuda").int()
    kernel.hydra(*qkv, kv_lengths=lengths)
    graph, out = capture(lambda: kernel.hydra(*qkv, kv_lengths=lengths))
    for now in ([9000] * 12, [0] * 12, [5] * 11 + [9000], [1] * 12, torch.randint(9000, (12,)).tolist()):
        lengths.copy_(torch.tensor(now))
        graph.replay()
        assert_right(out, *qkv, kv_lengths=lengths)
        assert all(torch.equal(kernel.hydra(*qkv, kv_lengths=lengths), out) for _ in range(50))


@pytest.mark.parametrize(
    ("queries", "dtype", "options"),
    [
        (1, torch.bfloat16, {}),
        (4, torch.float16, {"sliding_window": 512, "sink_tokens": 4}),
        (1, torch.float32, {}),
        (40, torch.bfloat16, {}),
    ],
)
def test_a_rows_bits_are_its_own(kernel, device, queries, dtype, options):
    """Alone, among short rows, and in a larger cache. The lse shows differences that the output's rounding hides."""
    others, keys, dim = (31, 2000, 128) if device == "cuda" else (2, 700, 16)
    q, k, v = random_qkv(device, 1 + others, 4, 2, queries, 3 * keys, dim, dtype)
    lengths = torch.randint(100, (1 + others,), device=device)
    lengths[1] = keys

    def run(rows, capacity, given):
        cache = (x[rows, :, :capacity] for x in (k, v))
        return kernel.hydra(q[rows], *cache, kv_lengths=given, batch_invariant=True, return_lse=True, **options)

    alone = run(slice(1, 2), keys, None)
    assert_right(alone, q[1:2], k[1:2, :, :keys], v[1:2, :, :keys], **options)
    assert_same_bits(run(slice(1, 2), 3 * keys, lengths[1:2]), alone)
    for capacity in (keys, 3 * keys):
        assert_same_bits(tuple(x[1:2] for x in run(slice(None), capacity, lengths)), alone)


@pytest.mark.parametrize("queries", [1, 30])
def test_a_packed_sequences_bits_are_its_own(kernel, device, queries):
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(device, queries=100 + queries, keys=400, dim=16))

    def run(first_query, first_key):
        cu_q, cu_k = starts([100 - first_query, queries], device), starts([100 - first_key, 300], device)
        most, options = max(100 - first_query, queries), {"return_attn_probs": True, "batch_invariant": True}
        tensors = q[first_query:], k[first_key:], v[first_key:]
        out, lse, _ = kernel.flash_attn_varlen_func(*tensors, cu_q, cu_k, most, 300, causal=True, **options)
        return out[-queries:], lse[:, -queries:]

    assert_same_bits(run(0, 0), run(100, 100))
    assert_same_bits(run(99, 13), run(100, 100))


def test_a_paged_rows_bits_are_its_own(kernel, device):
    q, k, v = map(flip, random_qkv(device, 3, keys=640, dim=16))
    (pools, table), lengths = paginate([k, v], 16), torch.tensor([530, 9, 640], device=device)
    options = {"batch_invariant": True, "return_softmax_lse": True}
    together = kernel.flash_attn_with_kvcache(q, *pools, cache_seqlens=lengths, block_table=table, **options)
    alone = kernel.flash_attn_with_kvcache(q[:1], *pools, cache_seqlens=530, block_table=table[:1, :34], **options)
    assert_same_bits(tuple(x[:1] for x in together), alone)


@pytest.mark.gpu
def test_invariance_with_more_rows_than_the_kept_counters(kernel):
    q, k, v = random_qkv("cuda", 3000, keys=600, dim=16)
    assert_same_bits(*(kernel.hydra(q[-n:], k[-n:], v[-n:], batch_invariant=True)[-1] for n in (1, 3000)))


@pytest.mark.parametrize("queries", [1, 5, 20, 300])
@pytest.mark.parametrize("splits", [0, 4])
@pytest.mark.parametrize("element_size", [2, 4])
def test_an_invariant_plan_compiles_the_same_code_for_any_batch(kernel, queries, splits, element_size):
    plan = internal(kernel, "_gpu.portable.plan").plan
    options = {"batch_invariant": True, "num_splits": splits}
    problem = make_problem(kernel, options, queries=queries, element_size=element_size, indirect=True)
    plans = [plan(problem._replace(batch=batch), make_gpu(kernel, (9, 0), 132)) for batch in (1, 7, 32, 64, 5000)]
    assert len({(each.config, each.max_splits) for each in plans}) == 1
