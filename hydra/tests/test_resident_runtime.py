"""ResidentCache in graphs, under torch.compile, and at full size."""

import gc

import pytest
import torch
from resident import assert_attends_right, make
from support import assert_same_bits, capture, random_qkv

gpu = pytest.mark.gpu


@gpu
@pytest.mark.parametrize(("budget", "offload"), [(144, False), (256, False), (256, True)])
@pytest.mark.parametrize("warm", [False, True])
def test_one_graph_serves_a_growing_cache(kernel, budget, offload, warm):
    qkv = random_qkv("cuda", 2, 8, 2, 700, 700)
    graphed, eager = (make(kernel, qkv[1], 700, budget=budget, offload=on) for on in (offload, False))
    new, lengths = [x[:, :, :1].clone() for x in qkv], torch.tensor([0, 50], device="cuda")
    if warm:
        graphed.step(*new)
        graphed.reset()
    graph, out = capture(lambda: graphed.step(*new))
    for cache in (graphed, eager):
        cache.append(*qkv[1:], lengths)
    for t in range(650):
        for target, x in zip(new, qkv, strict=True):
            target.copy_(x[:, :, t : t + 1])
        graph.replay()
        assert_same_bits(out, eager.step(*new))
    assert not graphed.overflowed.any()
    with pytest.raises(ValueError, match="max_tokens"):
        graphed.append(*new[1:])
    graph.replay()
    assert graphed.overflowed.tolist() == [False, True] and graphed.lengths.tolist() == [651, 700]
    assert out[1].isnan().all() and graphed.attend(new[0])[1].isnan().all()
    eager.append(*new[1:], torch.tensor([1, 0], device="cuda"))
    assert_same_bits(out[0], eager.attend(new[0])[0])


@gpu
@pytest.mark.parametrize("budget", [144, 256])
def test_a_graph_takes_chunks_and_resets_rows(kernel, budget):
    qkv, rows = random_qkv("cuda", 2, 8, 2, 3, 3), torch.zeros(2, dtype=torch.bool, device="cuda")
    caches = [make(kernel, qkv[1], 400, budget=budget, offload=True) for _ in range(2)]

    def step(cache):
        cache.reset(rows)
        return cache.step(*qkv)

    graph, out = capture(lambda: step(caches[0]))
    for turn in range(120):
        rows[0] = turn == 70
        for x in qkv:
            x.normal_()
        graph.replay()
        torch.testing.assert_close(out, step(caches[1]), atol=0.02, rtol=0.02)


@gpu
@pytest.mark.parametrize("offload", [False, True])
def test_an_eager_step_reads_nothing_back(kernel, offload):
    q, k, v = random_qkv("cuda", keys=900)
    cache, lengths = make(kernel, k, 2000, budget=256, offload=offload), torch.tensor([900], device="cuda")
    cache.step(q, k[:, :, :1], v[:, :, :1])
    torch.cuda.set_sync_debug_mode("error")
    try:
        cache.append(k, v, lengths)
        cache.step(q, k[:, :, :1], v[:, :, :1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.lengths.item() == 902


@gpu
def test_a_million_tokens_take_a_tenth_of_their_memory(kernel):
    q, k, v = random_qkv("cuda", 1, 32, 8, 1, 2**20, 128)
    k[0, :, 123456] = 2 * q[0, ::4, 0]
    plain = make(kernel, k, 2**20, budget=4096)
    plain.append(k, v)
    expected = plain.attend(q)
    torch.testing.assert_close(expected[0, ::4, 0], v[0, :, 123456], atol=0.05, rtol=0)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cache = make(kernel, k, 2**20, budget=4096, offload=True)
    cache.append(k, v)
    assert_same_bits(cache.attend(q), expected)
    assert torch.cuda.max_memory_allocated() - before <= (k.nbytes + v.nbytes) / 10


@gpu
@pytest.mark.parametrize(("page_size", "budget"), [(4, 30000), (16, 4096)])
def test_many_pages_and_a_large_budget(kernel, page_size, budget):
    q, k, v = random_qkv("cuda", 1, 4, 1, 1, 140000, 64)
    cache = make(kernel, k, 150000, budget=budget, page_size=page_size, offload=True)
    cache.append(k, v)
    for size in (0, 1, 4, 4):
        assert_attends_right(cache, size * torch.randn_like(q), k, v)


@gpu
@pytest.mark.parametrize(("batch", "max_tokens", "dim"), [(70000, 64, 16), (3, 2**22 + 64, 256)])
def test_many_rows_and_offsets_past_32_bits(kernel, batch, max_tokens, dim):
    q, k, v = random_qkv("cuda", batch, 1, 1, 1, 64, dim)
    options, outs = {"budget": 40, "sink_tokens": 2, "recent_tokens": 6}, []
    for rows in (slice(None), slice(-1, None)):
        cache = make(kernel, k[rows], max_tokens, **options)
        cache.append(k[rows], v[rows])
        outs.append(cache.attend(q[rows])[-1])
    torch.testing.assert_close(*outs, atol=0.01, rtol=0.01)


@gpu
def test_a_cache_may_die_while_it_is_in_use_or_during_a_capture(kernel):
    q, k, v = random_qkv("cuda", keys=9000)
    caches = [make(kernel, k, 9000, budget=1024, offload=True) for _ in range(3)]
    torch.cuda._sleep(10**8)
    outs = []
    for cache in caches:
        cache.append(k, v)
        outs.append(cache.attend(q))
    del cache, caches[0]
    graph, doubled = capture(lambda: (caches.pop(), gc.collect(), 2 * outs[0])[2])
    graph.replay()
    assert_same_bits(doubled, 2 * caches[0].attend(q))


def test_a_compiled_function_leaves_the_cache_out_of_its_graphs(kernel, portable_device):
    q, k, v = random_qkv(portable_device, 1, 2, 1, 1, 63, 16)
    caches = [make(kernel, k, 63, budget=40, sink_tokens=2, recent_tokens=6) for _ in range(2)]

    def layer(cache, q, k, v):
        return cache.step(q * 2, k, v) * 2

    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="eager")
    for cache in caches:
        cache.append(k[:, :, :60], v[:, :, :60])
    for t in range(60, 63):
        new = q, k[:, :, t : t + 1], v[:, :, t : t + 1]
        assert_same_bits(compiled(caches[0], *new), layer(caches[1], *new))


def test_it_does_not_depend_on_the_modes_that_it_was_made_in(kernel):
    q, k, v = random_qkv("cpu", keys=300, dtype=torch.float32)
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        cache = make(kernel, k, 300, budget=200)
        cache.append(k[:, :, :250], v[:, :, :250])
        cache.attend(q)
    cache.append(k[:, :, 250:], v[:, :, 250:])
    assert_attends_right(cache, q, k, v)
