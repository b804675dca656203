"""The backward pass, against autograd through the fp64 reference."""

import pytest
import torch
from common.loading import deterministic, internal
from gradient_checks import assert_gradients, check, gradients
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, capture, flip, random_qkv, reference, starts


@pytest.mark.parametrize("shard", range(4))
def test_any_problem(kernel, device, shard):
    @seed(shard)
    @settings(max_examples=3 if device == "cuda" else 6)  # On the GPU, each one compiles three kernels.
    @given(st.data())
    def run(data):
        torch.manual_seed(data.draw(st.integers(0, 2**16)))
        batch, kv_heads, group = (data.draw(st.integers(1, top)) for top in (2, 2, 3))
        queries, keys = data.draw(st.sampled_from([1, 5, 33, 70])), data.draw(st.integers(1, 150))
        dim, dtype = 8 * data.draw(st.integers(1, 32)), data.draw(st.sampled_from(DTYPES))
        options = {
            "is_causal": data.draw(st.booleans()),
            "sliding_window": data.draw(st.none() | st.integers(1, keys + 2)),
            "sink_tokens": data.draw(st.integers(0, 3) | st.integers(0, keys + 2)),
            "sinks": torch.randn(kv_heads * group, device=device) * 3 if data.draw(st.booleans()) else None,
            "kv_lengths": torch.randint(keys + 1, (batch,), device=device) if data.draw(st.booleans()) else None,
            "softcap": data.draw(st.sampled_from([None, 1.0, 30.0])),
            "scale": data.draw(st.sampled_from([None, None, 0.03, -0.1])),
            "through_lse": data.draw(st.booleans()),
        }
        check(kernel, *random_qkv(device, batch, kv_heads * group, kv_heads, queries, keys, dim, dtype), **options)

    run()


@pytest.mark.parametrize("members", [1, 2])
def test_any_mask_on_small_tiles(kernel, triton_device, monkeypatch, members):
    """Small enough for whole tiles between the edges, in both kernels. Both read those through tensor maps."""
    plan, tuning = internal(kernel, "_gpu.portable.plan"), internal(kernel, "_gpu.portable.tuning")
    monkeypatch.setattr(plan, "gradient_tiles", lambda *_: (tuning.Tiles(32, 32, 4, 2),) * 2)
    monkeypatch.setattr(plan, "team_size", lambda *_: members)
    if triton_device == "cpu":
        monkeypatch.setattr(plan, "_can_map", lambda problem, gpu, layout: members == 2)

    @settings(max_examples=40 if triton_device == "cuda" else 8)
    @given(st.integers(70, 150), st.integers(1, 150), st.booleans(), st.integers(1, 200), st.integers(1, 70))
    def run(queries, keys, causal, window, pinned):
        qkv = random_qkv(triton_device, 1, 2, 1, queries, keys, 16, torch.float16)
        check(kernel, *qkv, is_causal=causal, sliding_window=window, sink_tokens=pinned)

    run()


@pytest.mark.kernels_ci
def test_a_key_gets_the_weights_of_the_queries_that_see_it(kernel, device):
    """With q = 0 and a window of 2 beside one pinned key. The gradient from `sum` has strides of 0."""
    q, k, v = random_qkv(device, 1, 1, 1, 5, 5, 16, torch.float32)
    kernel.hydra(q * 0, k, v.requires_grad_(), sliding_window=2, sink_tokens=1).sum().backward()
    assert v.grad[0, 0, :, 0].tolist() == pytest.approx([2.5, 5 / 6, 2 / 3, 2 / 3, 1 / 3])


@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_batch(kernel, device, causal):
    sizes = [(70, 70), (0, 9), (3, 140), (20, 0), (40, 7)]
    cu_q, cu_k = (starts(lengths, device) for lengths in zip(*sizes, strict=True))
    q, k, v = (x[0].transpose(0, 1) for x in random_qkv(device, 1, 4, 2, 135, 230, 24))
    q[133:] = k[226:] = v[226:] = torch.nan  # outside all sequences
    leaves, weights = (
        [q, k, v, torch.randn(4, device=device)],
        [torch.randn_like(q), torch.randn(4, 135, device=device)],
    )
    options = {"window_size": (100, 5), "softcap": 4.0}

    def ours(q, k, v, sinks):
        given = {"causal": causal, "s_aux": sinks, "return_attn_probs": True}
        return kernel.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 70, 140, **given, **options)

    def right(q, k, v, sinks):
        pieces = [
            x[: cu[-1]].transpose(0, 1)[None].split(cu.diff().tolist(), 2)
            for x, cu in zip((q, k, v), (cu_q, cu_k, cu_k), strict=True)
        ]
        results = [reference(*qkv, is_causal=causal, sink_logits=sinks, **options) for qkv in zip(*pieces, strict=True)]
        out, lse = (torch.cat(each, 2)[0] for each in zip(*results, strict=True))
        return out.transpose(0, 1), lse

    expected = gradients(right, [x.double() for x in leaves], [weights[0][:133], weights[1][:, :133]])
    assert_gradients(gradients(ours, leaves, weights), expected, q.dtype)


def test_flash_attn_func_on_packed_qkv_with_an_odd_head_dim(kernel, device):
    qkv, weights = torch.randn(2, 40, 3, 2, 20, device=device).half(), [torch.randn(2, 40, 2, 20, device=device).half()]
    actual = gradients(lambda x: [kernel.flash_attn_func(*x.unbind(2), causal=True)], [qkv], weights)
    expected = gradients(lambda x: [flip(reference(*map(flip, x.unbind(2)))[0])], [qkv.double()], weights)
    assert_gradients(actual, expected, qkv.dtype)


def test_a_cache_with_an_odd_head_dim(kernel, device):
    qkv = random_qkv(device, batch=2, queries=40, keys=70, dim=21, dtype=torch.float16)
    lengths, weights = torch.tensor([70, 45], device=device), [torch.randn_like(qkv[0])]

    def ours(*qkv):
        return [flip(kernel.flash_attn_with_kvcache(*map(flip, qkv), cache_seqlens=lengths, causal=True))]

    expected = gradients(lambda *x: reference(*x, kv_lengths=lengths), [x.double() for x in qkv], weights)
    assert_gradients(gradients(ours, qkv, weights), expected, torch.float16)


def test_unaligned_views(kernel, device):
    check(kernel, *(x[..., 1:25] for x in random_qkv(device, queries=40, keys=50, dim=27)))


def test_unseen_slots_may_hold_nan_and_get_zeros(kernel, device):
    q, k, v = random_qkv(device, queries=9, keys=200, dim=16)
    options = {"kv_lengths": torch.tensor([150], device=device), "sliding_window": 30, "sink_tokens": 2}
    weights = [torch.randn_like(q)]
    expected = gradients(lambda *x: [kernel.hydra(*x, **options)], [q, k, v], weights)
    for unseen in (slice(2, 112), slice(150, None)):
        k[:, :, unseen] = v[:, :, unseen] = torch.nan
        assert not expected[1][:, :, unseen].any()
    assert_same_bits(gradients(lambda *x: [kernel.hydra(*x, **options)], [q, k, v], weights), expected)


@pytest.mark.parametrize("shape", [(0, 4, 2, 3, 5), (1, 4, 2, 0, 5), (1, 4, 2, 70, 0)])
def test_empty_inputs(kernel, device, shape):
    qkv = random_qkv(device, *shape)
    grads = gradients(lambda *x: [kernel.hydra(*x)], qkv, [torch.ones_like(qkv[0])])
    assert_same_bits(grads, tuple(map(torch.zeros_like, qkv)))


def test_through_merged_states_one_of_which_is_empty(kernel, device):
    qkv = random_qkv(device, queries=5, keys=60, dim=16, dtype=torch.float32)
    weights = [torch.randn_like(qkv[0]), torch.randn(1, 4, 5, device=device)]

    def merged(q, k, v):
        spans = slice(0), slice(20), slice(20, None)
        states = [kernel.hydra(q, k[:, :, s], v[:, :, s], is_causal=False, return_lse=True) for s in spans]
        return kernel.merge_states(*zip(*states, strict=True))

    expected = gradients(lambda *x: reference(*x, is_causal=False), [x.double() for x in qkv], weights)
    assert_gradients(gradients(merged, qkv, weights), expected, torch.float32)


def test_the_lse_alone_and_a_sink_of_minus_infinity(kernel, device):
    """The lse's gradient by the sink is the sink's weight: a quarter, beside three keys with scores of 0."""
    q, k, v = random_qkv(device, heads=2, keys=3, dim=16)
    sinks = torch.tensor([0, -torch.inf], device=device, requires_grad=True)
    kernel.hydra(q * 0, k, v, sink_logits=sinks, return_lse=True)[1].sum().backward()
    assert sinks.grad.tolist() == pytest.approx([0.25, 0])


def test_second_derivatives_and_changed_lengths_raise(kernel):
    (q, k, v), lengths = random_qkv("cpu", keys=9), torch.tensor([5])
    out = kernel.hydra(q.requires_grad_(), k, v, kv_lengths=lengths)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second-order"):
        dq.sum().backward()
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_cpu_memory_is_linear(kernel):
    q, k, v = random_qkv("cpu", heads=2, queries=6000, keys=6000, dim=8)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        kernel.hydra(q.requires_grad_(), k, v).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.function_events) <= 2 * 6000**2 * 4 / 16


@pytest.mark.parametrize("shape", [(2, 16, 8, 2100, 2100, 128), (1, 8, 1, 900, 1500, 64), (1, 4, 2, 700, 700, 256)])
@pytest.mark.parametrize("options", [{}, {"sliding_window": 600, "sink_tokens": 5, "softcap": 20.0}])
def test_every_tuned_shape_is_right_and_repeats_also_in_a_graph(kernel, gpu_path, shape, options):
    qkv, sinks = random_qkv("cuda", *shape), torch.randn(shape[1], device="cuda") + 4
    check(kernel, *qkv, sinks, **options)
    weights = [torch.randn_like(qkv[0]), torch.randn(qkv[0].shape[:3], device="cuda")]

    def step():
        return gradients(
            lambda *x: kernel.hydra(*x[:3], sink_logits=x[3], return_lse=True, **options), [*qkv, sinks], weights
        )

    with deterministic():
        expected = step()
        graph, grads = capture(step)
    for _ in range(10):
        graph.replay()
        assert_same_bits(grads, expected)


def test_extra_memory_is_linear_and_offsets_pass_32_bits(kernel, gpu_path, request):
    q, k, v = random_qkv("cuda", heads=64, kv_heads=8, queries=270_000, keys=270_000, dim=128)
    out = kernel.hydra(q.requires_grad_(), k, v.requires_grad_(), sliding_window=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    dq, dv = torch.autograd.grad(out, (q, v), out.detach())
    sums = 2 * (dq.nbytes + 2 * dv.nbytes) if request.node.callspec.id == "hopper" else 0  # in fp32
    assert torch.cuda.max_memory_allocated() - before - dq.nbytes - 2 * dv.nbytes <= 9 * 64 * 270_000 + sums
    assert_same_bits(dv[:, -1], 8 * v[:, -1].detach())
