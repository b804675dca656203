"""Judging gradients by autograd through the fp64 reference."""

import torch
from support import reference


def gradients(function, leaves, weights):
    """Of a loss that weighs the output and, if there is a weight for it, the lse."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    results = function(*leaves)[: len(weights)]
    return torch.autograd.grad(results, leaves, [w.to(r.dtype) for w, r in zip(weights, results, strict=True)])


def assert_gradients(actual, expected, dtype):
    """The output, the weights and their gradients are each rounded once. A row is held to its size, or the typical."""
    eps = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    for index, (ours, right) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == right.shape
        error, size = (ours - right).norm(dim=-1), right.norm(dim=-1)
        # Gradients that cancel to 0, as with one visible key, keep the rounding error of terms of about 1.
        limit = 3 * eps * (size + size.square().mean().sqrt() + 0.1 * right.shape[-1] ** 0.5)
        assert (error <= limit).all(), f"gradient {index} is {(error / limit).max():.3g} times its limit"


def check(kernel, q, k, v, sinks=None, through_lse=True, bias=None, **options):
    """`sinks` and `bias` are the sink logits and the `attn_mask`, whose gradients are judged too."""
    learned = {name: x for name, x in {"sink_logits": sinks, "attn_mask": bias}.items() if x is not None}
    leaves = [q, k, v, *learned.values()]
    grad_out = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
    weights = [grad_out, torch.randn(q.shape[:3], device=q.device)][: 1 + through_lse]

    def ours(q, k, v, *more):
        return kernel.hydra(q, k, v, return_lse=True, **dict(zip(learned, more, strict=True)), **options)

    def right(q, k, v, *more):
        return reference(q, k, v, **dict(zip(learned, more, strict=True)), **options)

    actual = gradients(ours, leaves, weights)
    assert [x.dtype for x in actual] == [x.dtype for x in leaves]
    assert_gradients(actual, gradients(right, [x.double() for x in leaves], weights), q.dtype)
