"""How hydra meets the rest of torch: tensors without memory, subclasses, dispatch modes and version counters."""

from functools import partial

import pytest
import torch
from resident import make
from support import assert_same_bits, flip, random_qkv, starts
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.kernels_ci


class Wrapped(torch.Tensor):
    """Like the result of a functional collective, it has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.name().partition("::")[2])
        return operator(*args, **(kwargs or {}))


def calls(kernel, q, k, v):
    """Every function's results."""
    cu_q, cu_k = starts([2, 3], q.device), starts([4, 5], q.device)
    out, lse = kernel.hydra(q, k, v, return_lse=True)
    return (
        *kernel.merge_states([out, q], [lse, lse]),
        kernel.flash_attn_func(flip(q), flip(k), flip(v)),
        kernel.flash_attn_varlen_func(*(flip(x)[0] for x in (q, k, v)), cu_q, cu_k, 3, 5),
        kernel.flash_attn_with_kvcache(flip(q), flip(k), flip(v), cache_seqlens=7),
    )


def small(device):
    return random_qkv(device, queries=5, keys=9, dim=16)


def test_meta_tensors_give_shapes_and_gradients(kernel):
    expected = [(x.shape, x.dtype) for x in calls(kernel, *small("cpu"))]
    qkv = [x.requires_grad_() for x in small("meta")]
    results = calls(kernel, *qkv)
    assert [(x.shape, x.dtype) for x in results] == expected
    grads = torch.autograd.grad(sum(x.sum() for x in results), qkv)
    assert [x.shape for x in grads] == [x.shape for x in qkv]
    assert all(x.is_meta for x in (*results, *grads))


@pytest.mark.parametrize("inside", [False, True])
def test_fake_tensors_give_shapes(kernel, inside):
    qkv, mode = small("cpu"), FakeTensorMode(allow_non_fake_inputs=True)
    expected = [x.shape for x in calls(kernel, *qkv)]
    run = partial(calls, kernel, *map(mode.from_tensor, qkv))
    if inside:
        with mode:
            results = run()
    else:
        results = run()
    assert [x.shape for x in results] == expected


def test_a_subclass_sees_the_operator(kernel, portable_device):
    qkv = small(portable_device)
    expected = kernel.hydra(*qkv, return_lse=True)
    for index in range(3):
        mixed = [Wrapped(x) if at == index else x for at, x in enumerate(qkv)]
        assert_same_bits(kernel.hydra(*mixed, return_lse=True), expected)
    out, lse = expected
    assert_same_bits(kernel.merge_states([Wrapped(out)], [lse]), kernel.merge_states([out], [lse]))


def test_a_dispatch_mode_sees_calls_that_have_run_without_it(kernel, portable_device):
    qkv = small(portable_device)
    expected = calls(kernel, *qkv)
    out = kernel.hydra(qkv[0].clone().requires_grad_(), *qkv[1:])
    with Watch() as watch:
        results = calls(kernel, *qkv)
        out.sum().backward()
    assert_same_bits(results, expected)
    assert {"attention", "merge_states", "gradients"} <= watch.seen


def test_selective_checkpointing_can_keep_the_attention(kernel, portable_device):
    leaves, kept = [x.requires_grad_() for x in small(portable_device)], []

    def policy(context, operator, *args, **kwargs):
        if operator.name().endswith("::attention"):
            kept.append(operator)
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    def layer(q, k, v):
        return kernel.hydra(q * 2, k, v).square()

    contexts = partial(create_selective_checkpoint_contexts, policy)
    out = checkpoint(layer, *leaves, use_reentrant=False, context_fn=contexts)
    assert_same_bits(torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(layer(*leaves).sum(), leaves))
    assert kept


def test_transforms_are_refused(kernel, portable_device):
    q, k, v = small(portable_device)
    kernel.hydra(q, k, v)
    for transformed in (
        lambda: torch.vmap(lambda q: kernel.hydra(q, k, v))(q[None]),
        lambda: torch.func.grad(lambda q: kernel.hydra(q, k, v).sum())(q),
    ):
        with pytest.raises(NotImplementedError, match=r"torch\.func"):
            transformed()


def test_gradients_without_memory(kernel, device):
    leaves = [x.requires_grad_() for x in small(device)]
    results = kernel.hydra(*leaves, return_lse=True)
    assert not any(x.any() for x in torch.autograd.grad(sum(x.sgn().sum() for x in results), leaves, retain_graph=True))
    grads = [torch.randn_like(x) for x in results]
    expected = torch.autograd.grad(results, leaves, grads, retain_graph=True)
    assert_same_bits(torch.autograd.grad(results, leaves, list(map(Wrapped, grads))), expected)


def test_zero_tensors_and_negated_views_count_as_their_values(kernel, portable_device):
    q, k, v = small(portable_device)
    out, lse = kernel.hydra(q, k, v, return_lse=True)
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype, device=q.device)
    assert_same_bits(kernel.hydra(zeros, k, v), kernel.hydra(q * 0, k, v))
    assert_same_bits(kernel.hydra(q, k, torch._neg_view(v)), -out)
    assert_same_bits(kernel.merge_states([torch._neg_view(out)], [lse])[0], -out)


def test_a_graph_that_was_traced_without_gradients_has_them(kernel, portable_device):
    qkv = *small(portable_device), torch.randn(4, device=portable_device)

    def layer(q, k, v, sinks):
        return kernel.hydra(q, k, v, sink_logits=sinks)

    traced = make_fx(layer)(*qkv)
    leaves = [x.requires_grad_() for x in qkv]
    assert_same_bits(*(torch.autograd.grad(run(*leaves).sum(), leaves) for run in (traced, layer)))


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("saved", range(2))
def test_appending_invalidates_a_backward_pass_that_saved_the_cache(kernel, portable_device, saved, watched):
    q, *caches = (flip(x).contiguous() for x in small(portable_device))
    loss = (caches[saved] * torch.ones_like(caches[saved], requires_grad=True)).sum()
    append = partial(kernel.flash_attn_with_kvcache, q, *caches, *(x[:, :5] * 2 for x in caches), cache_seqlens=1)
    if watched:
        with Watch():
            append()
    else:
        append()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_appending_to_a_cache_from_inference_mode(kernel, portable_device):
    with torch.inference_mode():
        q, k, v = (flip(x).contiguous() for x in small(portable_device))
        kernel.flash_attn_with_kvcache(q, k, v, k[:, :5] * 0, v[:, :5] * 0, cache_seqlens=4)
    assert not k[:, 4:].any() and not v[:, 4:].any()


def test_a_resident_cache_versions_its_lengths_and_refuses_what_has_no_memory(kernel, portable_device):
    q, k, v = small(portable_device)
    cache = make(kernel, k, 100, budget=200)
    out = kernel.hydra(q.clone().requires_grad_(), k, v, kv_lengths=cache.lengths)
    cache.append(k, v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    for bad in (Wrapped(k), torch._efficientzerotensor(k.shape, dtype=k.dtype, device=k.device)):
        with pytest.raises(TypeError, match=r"^k must be a plain tensor"):
            cache.append(bad, v)
    with Watch():
        results = cache.attend(q)
    assert_same_bits(results, cache.attend(q))


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize("budget", [144, 200])
def test_a_resident_cache_refuses_bad_tensors_after_good_steps(kernel, portable_device, budget):
    """A step whose tensors are like those of the step before skips most checks."""
    good = dict(zip("qkv", random_qkv(portable_device, keys=1), strict=True))
    cache = make(kernel, good["k"], 300, budget=budget)
    changes = [
        (TypeError, lambda x: None),
        (TypeError, Wrapped),
        (TypeError, torch.Tensor.half),
        (TypeError, torch.Tensor.to_sparse),
        (TypeError, lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)),
        (ValueError, lambda x: x.to("meta")),
        (ValueError, lambda x: x[..., :32]),
        (ValueError, lambda x: x[0]),
        (ValueError, freed),
        (NotImplementedError, lambda x: x.clone().requires_grad_()),
    ]
    cache.step(**good)
    for name, x in good.items():
        with torch.no_grad():
            cache.step(**good | {name: x.clone().requires_grad_()})
        for error, change in changes:
            with pytest.raises(error, match=f"^{name} "):
                cache.step(**good | {name: change(x)})
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=f"^{name} has a tangent"):
            cache.step(**good | {name: forward_ad.make_dual(x, x)})
    assert cache.lengths.tolist() == [4]


@pytest.mark.parametrize("name", ["q", "k", "v", "sink_logits"])
@pytest.mark.parametrize("place", [0, 1])
def test_freed_storage_is_an_error(kernel, device, name, place):
    given = dict(zip("qkv", random_qkv(device), strict=True))
    given["sink_logits"] = torch.zeros(given["q"].shape[1], device=device)
    given[name] = torch.stack([given[name]] * 2)[place]
    kernel.hydra(**given)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^{name} has no values"):
        kernel.hydra(**given)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match=f"^{name} has no values"):
        kernel.hydra(**given)  # A dispatch mode sends it through the operator.
