"""What a module should compute from its parameters, by dense attention."""

import torch
from support import reference


def plain_forward(module, x, kernel_size, padded=None, gain=1, **window):
    """`padded` is the grid that zeros extend `x` to, and `gain` multiplies the attention weights."""
    real = (slice(None), *map(slice, x.shape[1:-1]))
    grid = padded or x.shape[1:-1]
    whole = x.new_zeros(len(x), *grid, x.shape[-1])
    whole[real] = x
    q, k, v = (part.unflatten(-1, (module.num_heads, -1)) for part in module.qkv(whole).chunk(3, -1))
    rpb = getattr(module, "rpb", None)
    bias = None if rpb is None else reference.position_bias(rpb, grid, kernel_size, **window)
    mask = reference.neighborhood_mask(grid, kernel_size, **window)
    out, _ = reference.masked_attention(q, k, v, mask, module.scale, bias=bias)
    return module.proj(gain * out[real].flatten(-2))


def assert_as_plain(module, x, kernel_size, **options):
    """In its output, and in the gradients of its input and of every parameter."""
    x, cotangent = x.detach().requires_grad_(), torch.randn_like(x)
    actual, expected = (
        (out, torch.autograd.grad(out, [x, *module.parameters()], cotangent))
        for out in (module(x), plain_forward(module, x, kernel_size, **options))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
