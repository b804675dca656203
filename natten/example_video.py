"""A video diffusion block with text tokens, on a batch of two resolutions, against dense masked attention.

Video tokens see a window of tiles and their prompt. Text tokens see the whole video and the prompt. The program checks
the block's outputs and gradients, and times one training step. On a GPU, the dense masks take several GB.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from kernels import get_local_kernel
from torch import Tensor, nn
from torch.nn import functional

natten = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
ON_GPU = torch.cuda.is_available()
device = "cuda" if ON_GPU else "cpu"

# Sizes are frames, height and width. The first sample fills the grid, and the first prompt has no padding.
SIZES = [(12, 32, 48), (12, 24, 32)] if ON_GPU else [(4, 8, 10), (3, 6, 8)]
TILE = (2, 8, 8) if ON_GPU else (1, 2, 2)
WINDOW = tuple(3 * side for side in TILE)
PROMPTS = [128, 41] if ON_GPU else [8, 3]
HEADS = 8 if ON_GPU else 2
WIDTH = HEADS * (64 if ON_GPU else 16)
TOLERANCE = 0.03 if ON_GPU else 1e-4  # A GPU computes in bf16.
GRID = SIZES[0]
TEXT = PROMPTS[0]

grid_sizes = torch.tensor(SIZES, device=device)
prompt_padding = torch.arange(TEXT, device=device) >= torch.tensor(PROMPTS, device=device)[:, None]
places = torch.ones(GRID, device=device).nonzero()
# A sequence holds the video's tokens in row-major order, and then the text's.
real = torch.cat([(places < grid_sizes[:, None]).all(-1), ~prompt_padding], 1)

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def dense_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attend over `[batch, tokens, heads, dim]`, with a mask `[batch, queries or 1, keys]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask[:, None]).transpose(1, 2)


def sliding_tile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    video = natten.na3d(
        *(x[:, :-TEXT].unflatten(1, GRID) for x in (q, k, v)),
        kernel_size=WINDOW,
        stride=TILE,
        additional_keys=k[:, -TEXT:],
        additional_values=v[:, -TEXT:],
        additional_padding_mask=prompt_padding,
        grid_sizes=grid_sizes,
    )
    text = dense_attention(q[:, -TEXT:], k, v, real[:, None])  # These few queries take linear time.
    return torch.cat([video.flatten(1, 3), text], 1)


def dense_mask() -> Tensor:
    """Return which keys each token sees. A tile's window has three tiles along each axis, and shifts at a border."""
    mask = real[:, None].repeat(1, real.shape[1], 1)
    for sample, sizes in enumerate(SIZES):
        for axis, (size, side) in enumerate(zip(sizes, TILE, strict=True)):
            tile = places[:, axis] // side
            centre = tile.clamp(1, size // side - 2)[:, None]
            mask[sample, :-TEXT, :-TEXT] &= (tile >= centre - 1) & (tile <= centre + 1)
    return mask


class Block(nn.Module):
    """A transformer block whose norms and residual branches follow the embedding of the noise level."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 6 * WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor, noise_level: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
        """Return the output, and that of the attention alone, since the residual would hide an error in it."""
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(noise_level)[:, None].chunk(6, -1)
        normed = functional.layer_norm(x, [WIDTH]) * (1 + scale) + shift
        q, k, v = self.qkv(normed).unflatten(-1, (3, HEADS, -1)).unbind(2)
        attended = attention(q, k, v).flatten(2) * real[..., None]
        x = x + gate * self.proj(attended)
        x = x + mlp_gate * self.mlp(functional.layer_norm(x, [WIDTH]) * (1 + mlp_scale) + mlp_shift)
        return x * real[..., None], attended


torch.manual_seed(0)
block = Block().to(device)
tokens = torch.randn(*real.shape, WIDTH, device=device, requires_grad=True)
target = torch.randn_like(tokens)
noise_level = torch.randn(len(SIZES), WIDTH, device=device)


def step(attention: Attention, bf16: bool = ON_GPU) -> dict[str, Tensor]:
    """Return the outputs and all gradients of one training step."""
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        out, attended = block(tokens, noise_level, attention)
    leaves = {"tokens": tokens, **dict(block.named_parameters())}
    grads = torch.autograd.grad((out - target).square().sum(), list(leaves.values()))
    named = {f"gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {"output": out.detach(), "attention": attended.detach(), **named}


def milliseconds(attention: Attention) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        step(attention)
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


masked_attention = partial(dense_attention, mask=dense_mask())
expected = step(masked_attention, bf16=False)
print(f"Videos of {SIZES[0]} and {SIZES[1]} tokens, prompts of {PROMPTS[0]} and {PROMPTS[1]}, window {WINDOW}")
print("Relative error against dense masked attention in fp32:")
for name, actual in step(sliding_tile_attention).items():
    error = float((actual - expected[name]).norm() / expected[name].norm())
    print(f"  {name:30} {error:.1e}")
    assert error < TOLERANCE, name
ours = milliseconds(sliding_tile_attention)
theirs = milliseconds(masked_attention)
where = torch.cuda.get_device_name() if ON_GPU else "the CPU"
print(f"Forward and backward of the block on {where}: natten {ours:.1f} ms, dense masked attention {theirs:.1f} ms")
