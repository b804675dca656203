"""Dropout. With the identity for values, the output shows which weights were kept."""

import pytest
import torch
from common.loading import internal
from gradient_checks import assert_gradients, gradients
from support import assert_right, assert_same_bits, capture, flip, random_qkv, reference, starts
from torch.utils.checkpoint import checkpoint


def pattern_qkv(device, batch, heads, queries, keys, dtype=torch.float32):
    """All weights are equal, and each goes to its own dim of the output."""
    q, k, _ = random_qkv(device, batch, heads, 1, queries, keys, 16, dtype)
    return q * 0, k, torch.eye(keys, device=device, dtype=dtype).expand(batch, 1, keys, keys)


def kept(kernel, device, dropout_p, *sizes):
    return kernel.hydra(*pattern_qkv(device, *sizes), is_causal=False, dropout_p=dropout_p) != 0


def after_seed(function, *arguments, **options):
    torch.manual_seed(7)
    return function(*arguments, **options)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("more", [False, True])
def test_both_passes_drop_the_same_weights(kernel, device, request, queries, more):
    dim = 128 if request.node.callspec.params["device"] == "hopper" else 16
    qkv = random_qkv(device, 2, 2, 1, queries, 128, dim)
    leaves = [*qkv, torch.randn(queries, 128, device=device)] if more else qkv
    options = {"softcap": 3.0, "sink_logits": torch.randn(2, device=device), "sliding_window": 90} if more else {}
    blank = pattern_qkv(device, 2, 2, queries, 128, torch.bfloat16)
    factors = (after_seed(kernel.hydra, *blank, is_causal=False, dropout_p=0.25) != 0) / 0.75
    weights = [torch.randn_like(qkv[0]), torch.randn(2, 2, queries, device=device)]

    def ours(q, k, v, bias=None):
        return after_seed(kernel.hydra, q, k, v, attn_mask=bias, dropout_p=0.25, return_lse=True, **options)

    def right(q, k, v, bias=None):
        return reference(q, k, v, attn_mask=bias, dropout_factors=factors, **options)

    assert_right(ours(*leaves), *qkv, attn_mask=leaves[3] if more else None, dropout_factors=factors, **options)
    expected = gradients(right, [x.double() for x in leaves], weights)
    assert_gradients(gradients(ours, leaves, weights), expected, torch.bfloat16)


def test_a_huge_score_whose_weight_is_dropped(kernel, device):
    """The keys' kernel must still notice that the query needs its second, careful pass."""
    _, k, v = random_qkv(device, 1, 1, 1, queries=1, keys=1, dim=16, dtype=torch.float32)
    leaves = [x.requires_grad_() for x in (k * 1000, k, v)]
    out = kernel.hydra(*leaves, dropout_p=0.999)
    assert not out.any()
    assert not any(x.any() for x in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_weights_are_dropped_independently(kernel, dropout_p):
    """Each statistic is a sum of about a million standardised terms, so it lies within five deviations of 0."""
    x, other_call = (kept(kernel, "cpu", dropout_p, 4, 4, 256, 256).double() for _ in range(2))
    x, other_call = ((each - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5 for each in (x, other_call))
    neighbours = [x * x.roll(1, dim) for dim in range(4)]
    squares = (x * x.roll(1, 2) * x.roll(1, 3) * x.roll((1, 1), (2, 3)), (x * x.mT).triu(1))
    for terms in (x, x * other_call, *neighbours, *squares):
        assert terms.sum().abs() < 5 * x.numel() ** 0.5
    for dim in (2, 3):  # A query keeps as many keys as chance says, and a key as many queries.
        assert x.sum(dim).var().item() / 256 == pytest.approx(1, abs=0.15)


def test_the_kernels_drop_what_the_cpu_backend_drops(kernel, triton_device, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device, **__: torch.tensor([2**32 - 5, 12345], device=device))
    actual = kept(kernel, triton_device, 0.3, 2, 3, 40, 24).cpu()
    index = [torch.arange(size).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(actual.shape)]
    batch, head, query, key = index
    keeps = internal(kernel, "_cpu.dropout").keeps
    assert_same_bits(actual, keeps(torch.tensor([2**32 - 5, 12345]), 0.3, batch, head, query - 16, key))


def test_it_follows_the_generator(kernel, portable_device):
    qkv = random_qkv(portable_device, queries=9, keys=30, dim=16)
    first, second = ([kernel.hydra(*qkv, dropout_p=0.5) for _ in range(3)] for _ in map(torch.manual_seed, (7, 7)))
    assert_same_bits(first, second)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[1], first[2])


def test_a_call_that_drops_nothing_or_raises_draws_nothing(kernel):
    qkv, state = random_qkv("cpu"), torch.get_rng_state()
    kernel.hydra(*qkv, dropout_p=0.0)
    with pytest.raises(ValueError, match=r"^sliding_window"):
        kernel.hydra(*qkv, dropout_p=0.5, sliding_window=0)
    assert_same_bits(torch.get_rng_state(), state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_weights_again(kernel, portable_device, reentrant):
    qkv = random_qkv(portable_device, queries=9, keys=30, dim=16)

    def grads(wrap):
        leaves = [x.clone().requires_grad_() for x in qkv]
        after_seed(wrap, lambda *x: kernel.hydra(*x, dropout_p=0.5), *leaves).square().sum().backward()
        return [x.grad for x in leaves]

    assert_same_bits(grads(lambda *x: checkpoint(*x, use_reentrant=reentrant)), grads(lambda f, *x: f(*x)))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_call_in_a_compiled_graph_has_its_own_pattern(kernel, portable_device, checkpointed):
    torch.compiler.reset()
    q, k, v = pattern_qkv(portable_device, 1, 1, 16, 16)
    v = v.clone().requires_grad_()

    def twice(v):
        return [kernel.hydra(q, k, v, is_causal=False, dropout_p=0.5) for _ in range(2)]

    function = (lambda v: checkpoint(twice, v, use_reentrant=False)) if checkpointed else twice
    backend = "inductor" if portable_device == "cuda" else "aot_eager"
    first, second = torch.compile(function, fullgraph=True, backend=backend)(v)
    assert not torch.equal(first, second)
    grad_out = torch.randn_like(first)
    torch.testing.assert_close(torch.autograd.grad(first, v, grad_out)[0], first.mT @ grad_out)


def test_packed_sequences_drop_what_a_batch_does(kernel, device):
    qkv = [flip(x) for x in random_qkv(device, 2, queries=20, keys=20, dim=13, dtype=torch.float32)]
    offsets = starts([20, 20], device)

    def packed(*batch):
        flat = (x.flatten(0, 1) for x in batch)
        return [after_seed(kernel.flash_attn_varlen_func, *flat, offsets, offsets, 20, 20, 0.3).unflatten(0, (2, 20))]

    def batched(*batch):
        return [after_seed(kernel.flash_attn_func, *batch, 0.3)]

    weights = [torch.randn_like(qkv[0])]
    assert not torch.equal(batched(*qkv)[0], kernel.flash_attn_func(*qkv))
    torch.testing.assert_close(packed(*qkv), batched(*qkv))
    torch.testing.assert_close(gradients(packed, qkv, weights), gradients(batched, qkv, weights))


@pytest.mark.gpu
def test_each_replay_drops_other_weights(kernel):
    qkv = pattern_qkv("cuda", 1, 2, 64, 64)
    kernel.hydra(*qkv, dropout_p=0.5)
    graph, out = capture(lambda: kernel.hydra(*qkv, dropout_p=0.5))
    first, second = (graph.replay() or out.clone() for _ in range(2))
    assert not torch.equal(first, second)
