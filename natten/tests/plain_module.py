"""What a module should compute from its parameters, by dense attention."""

import torch
from support import reference


def plain_forward(module, x, kernel_size, padded=None, weight_scale=1, **window):
    """Compute the output. Zeros extend `x` to the grid `padded`, and `weight_scale` multiplies the weights."""
    unpadded = (slice(None), *map(slice, x.shape[1:-1]))
    grid = padded or x.shape[1:-1]
    padded_x = x.new_zeros(len(x), *grid, x.shape[-1])
    padded_x[unpadded] = x
    q, k, v = (part.unflatten(-1, (module.num_heads, -1)) for part in module.qkv(padded_x).chunk(3, -1))
    rpb = getattr(module, "rpb", None)
    bias = None if rpb is None else reference.position_bias(rpb, grid, kernel_size, **window)
    mask = reference.neighborhood_mask(grid, kernel_size, **window)
    out, _ = reference.masked_attention(q, k, v, mask, module.scale, bias=bias)
    return module.proj(weight_scale * out[unpadded].flatten(-2))


def assert_as_plain(module, x, kernel_size, **options):
    """Assert that the output, and the gradients of the input and of every parameter, match `plain_forward`."""
    x = x.detach().requires_grad_()
    grad_out = torch.randn_like(x)

    def with_gradients(out):
        return out, torch.autograd.grad(out, [x, *module.parameters()], grad_out)

    actual = with_gradients(module(x))
    expected = with_gradients(plain_forward(module, x, kernel_size, **options))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
