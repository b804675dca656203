"""Prefill and training at sizes that fill the warp-specialised kernels' pipelines, on them and on the portable ones."""

import math
import threading
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from common.loading import deterministic, forget_calls, internal, kernels_of, pass_first_use
from gradient_checks import assert_gradients, gradients
from gradient_checks import check as check_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_right,
    assert_right_flash,
    assert_same_bits,
    capture,
    check,
    flip,
    random_qkv,
    reference,
    starts,
)

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="no GPU of sm_90"
)
FUSED = {"hopper_forward", "begin_backward", "hopper_backward", "end_backward"}
TOKENS = st.integers(1, 700) | st.sampled_from([63, 64, 65, 127, 128, 129, 192, 256, 384])


@pytest.fixture
def few_blocks(kernel, gpu_path, monkeypatch, request):
    """Each block gets many work items of a small problem. The test must reach the path that it is named for."""
    runtime, checker, answers = internal(kernel, "_common.runtime"), internal(kernel, "_common.trust"), []
    gpu, prefer = runtime.describe(torch.device("cuda"))._replace(multiprocessors=3), checker.prefer
    monkeypatch.setattr(runtime, "describe", lambda device: gpu)
    monkeypatch.setattr(checker, "prefer", lambda *given: answers.append(given[1]) or prefer(*given))
    yield
    accepted = any(isinstance(answer, internal(kernel, "_common.families").Accepted) for answer in answers)
    assert accepted == (request.node.callspec.params["gpu_path"] == "hopper")


@pytest.mark.parametrize(
    ("dim", "dtype"), [(64, torch.bfloat16), (72, torch.bfloat16), (128, torch.float16), (256, torch.bfloat16)]
)
@pytest.mark.parametrize("pinned", [False, True])
def test_any_mask_with_nan_in_unseen_slots(kernel, few_blocks, dim, dtype, pinned):
    @settings(max_examples=60)
    @given(TOKENS, TOKENS, st.booleans(), TOKENS | st.just(2000), st.integers(1, 300), st.data())
    def run(queries, keys, causal, window, first, data):
        lengths = [keys, data.draw(st.integers(0, keys))]
        q, k, v = random_qkv("cuda", 2, 4, 2, queries + 64, keys, dim, dtype)
        options = {"is_causal": causal, "sliding_window": window, "sink_tokens": first * pinned}
        options |= {"kv_lengths": torch.tensor(lengths, device="cuda"), "sink_logits": torch.randn(4, device="cuda")}
        spoilt = torch.stack([k, v])
        for row, length in enumerate(lengths):
            spoilt[:, row, :, length:] = torch.nan
            spoilt[:, row, :, first * pinned : max(length - queries - 64 - window + 1, 0)] = torch.nan
        assert_right(kernel.hydra(q, *spoilt, return_lse=True, **options), q, k, v, **options)

    run()


@pytest.mark.parametrize(
    ("dim", "v_dim", "members", "pinned"),
    [
        (128, 128, 1, False),
        (128, 128, 2, False),
        (128, 128, 4, True),
        (72, 72, 1, False),
        (64, 64, 2, True),
        (192, 128, 1, False),
        (256, 256, 4, False),
        (512, 512, 2, False),
    ],
)
def test_gradients_of_any_mask_with_nan_in_unseen_slots(kernel, few_blocks, monkeypatch, dim, v_dim, members, pinned):
    planning = internal(kernel, "_gpu.hopper.plan")
    monkeypatch.setattr(planning, "team_size", lambda *_: members)

    @settings(max_examples=50)
    @given(TOKENS, TOKENS, st.booleans(), TOKENS | st.just(2000), st.integers(1, 300), st.data())
    def run(queries, keys, causal, window, first, data):
        lengths = [keys, data.draw(st.integers(0, keys))]
        q, k, v = random_qkv("cuda", 2, 8, 2, queries, keys, dim, v_dim=v_dim)
        options = {"is_causal": causal, "sliding_window": window, "sink_tokens": first * pinned}
        options["kv_lengths"], weights = torch.tensor(lengths, device="cuda"), [torch.randn_like(q[..., :v_dim])]
        expected = gradients(lambda *x: reference(*x, **options), [x.double() for x in (q, k, v)], weights)
        for row, length in enumerate(lengths):
            for unseen in (slice(length, None), slice(first * pinned, max(length - queries - window + 1, 0))):
                k[row, :, unseen] = v[row, :, unseen] = torch.nan
        assert_gradients(gradients(lambda *x: [kernel.hydra(*x, **options)], [q, k, v], weights), expected, q.dtype)

    run()


@pytest.mark.parametrize(("kv_heads", "softcap"), [(1, None), (2, None), (1, 9.0), (2, 9.0)])
def test_packed_sequences_keep_a_nan_to_themselves(kernel, few_blocks, kv_heads, softcap):
    @settings(max_examples=25)
    @given(st.lists(st.tuples(TOKENS | st.just(0), TOKENS | st.just(0)), min_size=2, max_size=6), st.booleans())
    def run(sizes, causal):
        cu_q, cu_k = (starts(lengths, "cuda") for lengths in zip((70, 70), *sizes, (70, 70), strict=True))
        q, k, v = (flip(x)[0] for x in random_qkv("cuda", 1, 2, kv_heads, int(cu_q[-1]), int(cu_k[-1]), 96))
        weights, options = torch.randn_like(q), {"window_size": (300, 150), "softcap": softcap}
        for x in (q, k, v, weights):
            x[:70] = x[-70:] = torch.nan

        def ours(*qkv):
            return kernel.flash_attn_varlen_func(
                *qkv, cu_q, cu_k, 700, 700, causal=causal, return_attn_probs=True, **options
            )

        (out, lse, _), grads = ours(q, k, v), gradients(ours, [q, k, v], [weights])
        for at, (queries, keys) in enumerate(sizes, 1):
            spans = [slice(int(cu[at]), int(cu[at + 1])) for cu in (cu_q, cu_k, cu_k)]
            alone = [x[None, span] for x, span in zip((q, k, v), spans, strict=True)]
            assert_right_flash((out[None, spans[0]], lse[None, :, spans[0]]), *alone, is_causal=causal, **options)
            actual = [x[None, span] for x, span in zip(grads, spans, strict=True)]
            if queries and keys:
                right = gradients(
                    lambda *x: [flip(reference(*map(flip, x), is_causal=causal, **options)[0])],
                    [x.double() for x in alone],
                    [weights[None, spans[0]]],
                )
                assert_gradients(actual, right, q.dtype)
            else:
                assert not any(x.any() for x in actual)

    run()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [0.0, 30.0, -1000.0, 4000.0, -20000.0, 60000.0])
@pytest.mark.parametrize("scale", [0.3, 1000.0])
def test_equal_scores_of_any_size_give_the_mean(kernel, gpu_path, dtype, size, scale):
    q, k, v = random_qkv("cuda", queries=300, keys=300, dim=128, dtype=dtype)
    out, lse = kernel.hydra(q.fill_(size), k.fill_(abs(size)), v, scale=scale, return_lse=True)
    expected = reference(q * 0, k * 0, v)
    torch.testing.assert_close(out.double(), expected[0], rtol=2 * torch.finfo(dtype).eps, atol=1e-4)
    score = 128 * scale * q[0, 0, 0, 0].item() * k[0, 0, 0, 0].item()
    torch.testing.assert_close(lse.double(), expected[1] + score, rtol=2e-6, atol=1e-5)


@pytest.mark.parametrize("step", [-0.3, -0.011, -0.004, 0.004, 0.011, 0.3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_climb_or_fall_along_the_keys(kernel, gpu_path, step, dtype):
    """A row's largest score moves in every tile, in every few, or never. Steeper ones outgrow fp32's precision."""
    q, k, v = random_qkv("cuda", queries=200, keys=1500, dim=128, dtype=dtype)
    q[..., 0], k[..., 0] = math.sqrt(128), step * torch.arange(1500, device="cuda")
    out, lse = kernel.hydra(q, k, v, return_lse=True)
    assert_right(out, q, k, v)
    torch.testing.assert_close(lse.double(), reference(q, k, v)[1], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_1000_runs_give_the_same_bits(kernel, gpu_path, dim):
    qkv = random_qkv("cuda", 2, 16, 4, 1100, 1300, dim)
    first = kernel.hydra(*qkv, return_lse=True)
    assert_right(first, *qkv)
    runs = (kernel.hydra(*qkv, return_lse=True) for _ in range(1000))
    assert not sum((out != first[0]).sum() + (lse != first[1]).sum() for out, lse in runs)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_every_option_at_once_in_both_passes(kernel, few_blocks, dim):
    """Equal weights and one-hot values show which weights dropout keeps."""
    qkv = random_qkv("cuda", 2, 4, 2, queries=300, keys=320, dim=dim, dtype=torch.float16)
    bias, weights = torch.randn(2, 1, 300, 320, device="cuda"), [torch.randn_like(qkv[0])]
    bias[0, :, :140, 100:] = -torch.inf
    given = {"alibi_slopes": torch.rand(2, 4, device="cuda") / 50, "softcap": 4.0, "attention_chunk": 250}

    def ours(q, k, v, attn_mask=None, **options):
        torch.manual_seed(7)
        return [kernel.hydra(q, k, v, attn_mask=attn_mask, dropout_p=0.25, is_causal=False, **options)]

    one_hot = torch.eye(320, device="cuda", dtype=torch.float16).repeat(2, 2, 1, 1)
    factors = (ours(qkv[0][..., :64] * 0, qkv[1][..., :64], one_hot)[0] != 0) / 0.75
    options = given | {"is_causal": False, "dropout_factors": factors}
    assert_right(ours(*qkv, bias, **given)[0], *qkv, attn_mask=bias, **options)
    leaves = [*qkv, bias]
    expected = gradients(lambda *x: reference(*x[:3], attn_mask=x[3], **options), [x.double() for x in leaves], weights)
    assert_gradients(gradients(partial(ours, **given), leaves, weights), expected, torch.float16)


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (192, 128), (256, 256), (512, 512)])
def test_deterministic_gradients_repeat_at_any_head_dim(kernel, gpu_path, dim, v_dim):
    qkv = random_qkv("cuda", 2, 8, 2, 1100, 1300, dim, v_dim=v_dim)
    step = partial(gradients, lambda *x: [kernel.hydra(*x)], qkv, [torch.randn_like(qkv[0][..., :v_dim])])
    with deterministic():
        expected = step()
        assert not sum((x != y).sum() for _ in range(100) for x, y in zip(step(), expected, strict=True))


@on_hopper
def test_the_plan_and_the_ways_to_ask_for_repeatable_gradients(kernel):
    pass_first_use(kernel)
    qkv = [flip(x).requires_grad_() for x in random_qkv("cuda", 1, 32, 8, 4096, 4096, 128)]

    def step(**options):
        return torch.autograd.grad(kernel.flash_attn_func(*qkv, causal=True, **options), qkv, qkv[0])

    portable = {"query_gradients", "key_gradients"}
    assert kernels_of(step) == FUSED
    assert kernels_of(lambda: step(deterministic=True)) == {"hopper_forward", "begin_backward", "hopper_sweep"}
    assert kernels_of(lambda: step(batch_invariant=True)) == {"attention", *portable}
    expected = step(deterministic=True)
    with deterministic():
        assert not sum((x != y).sum() for _ in range(1000) for x, y in zip(step(), expected, strict=True))


@on_hopper
def test_fused_gradients_on_a_fresh_thread_and_in_a_graph(kernel):
    pass_first_use(kernel)
    qkv = random_qkv("cuda", 2, 32, 8, 2100, 2100, 128)
    weights, results = [torch.randn_like(qkv[0])], []

    def step():
        return gradients(lambda *x: [kernel.hydra(*x)], qkv, weights)

    thread = threading.Thread(target=lambda: results.append(kernels_of(step)))
    thread.start()
    thread.join()
    assert results == [FUSED]
    graph, grads = capture(step)
    for _ in range(20):
        qkv[0].normal_()
        graph.replay()
        with deterministic():
            assert_gradients(grads, [x.float() for x in step()], torch.bfloat16)


@on_hopper
@pytest.mark.parametrize("fault", [None, "wrong", "raises"])
def test_an_untested_triton_is_checked_once(kernel, monkeypatch, recwarn, fault):
    forget_calls(kernel, monkeypatch.setattr)  # A prepared call keeps the `run` that this test replaces.
    checker, launch = internal(kernel, "_common.trust"), internal(kernel, "_gpu.hopper.backward")
    qkv, fused, calls = random_qkv("cuda", 1, 32, 8, 2048, 2048, 128), launch.Backward.run, []

    def spy(*arguments):
        calls.append(1)
        if fault == "raises":
            raise RuntimeError("a changed compiler")
        grads = fused(*arguments)
        return grads._replace(q=grads.q * (1.1 if fault else 1.0))

    monkeypatch.setattr(launch.Backward, "run", spy)
    monkeypatch.setattr(checker, "_verdict", None)
    monkeypatch.setattr(checker, "_passed", set())
    monkeypatch.setattr(checker, "TESTED", False)
    capture(lambda: kernel.hydra(*qkv))
    assert checker._verdict is None and not checker._passed
    state = torch.cuda.get_rng_state()
    names = kernels_of(lambda: kernel.hydra(*qkv)) and kernels_of(lambda: kernel.hydra(*qkv))
    assert_same_bits(torch.cuda.get_rng_state(), state)
    assert (len(calls), names) == (1 if fault == "raises" else 2, {"attention" if fault else "hopper_forward"})
    assert sum("cannot use its Hopper kernels" in str(each.message) for each in recwarn) == bool(fault)
    check(kernel, *qkv)
    check_gradients(kernel, *(x[:, : x.shape[1] // 4] for x in qkv))


@on_hopper
@pytest.mark.parametrize(("error", "verdict"), [(torch.cuda.OutOfMemoryError, True), (TypeError, False)])
def test_a_later_failure_takes_the_portable_kernels(kernel, monkeypatch, recwarn, error, verdict):
    forget_calls(kernel, monkeypatch.setattr)  # A prepared call keeps the `run` that this test replaces.
    checker = internal(kernel, "_common.trust")
    qkv = random_qkv("cuda", 1, 32, 8, 4096, 4096, 128)
    step = partial(gradients, lambda *x: [kernel.hydra(*x)], qkv, qkv[:1])
    with monkeypatch.context() as portable:
        portable.setattr(internal(kernel, "_gpu.hopper.plan"), "backward_pays", lambda *_: False)
        forget_calls(kernel, portable.setattr)
        expected = step()
    for name, value in {"TESTED": False, "_verdict": True}.items():
        monkeypatch.setattr(checker, name, value)
    monkeypatch.setattr(internal(kernel, "_gpu.hopper.backward").Backward, "run", Mock(side_effect=error))
    assert_same_bits(step(), expected)
    assert checker._verdict is verdict
    assert sum("cannot use its Hopper kernels" in str(each.message) for each in recwarn) == (not verdict)


def test_a_cache_without_rows(kernel, gpu_path):
    q, k, v = map(flip, random_qkv("cuda", queries=300, dim=128))
    rows = torch.zeros(1, dtype=torch.int32, device="cuda")
    assert not kernel.flash_attn_with_kvcache(q, k[:0], v[:0], cache_seqlens=rows, cache_batch_idx=rows).any()
