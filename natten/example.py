"""Train a small denoiser on neighborhood attention, and the same model on dense masked attention: the losses match."""

import copy
from pathlib import Path

import torch
from kernels import get_local_kernel
from torch import Tensor, nn
from torch.nn import functional

natten = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
device = "cuda" if torch.cuda.is_available() else "cpu"
SIDE, WIDTH, HEADS, WINDOW, STEPS = 12, 32, 2, 5, 60


class DenseAttention(nn.Module):
    """The same weights and window, by masking attention between all tokens."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.qkv, self.proj = layer.get_submodule("qkv"), layer.get_submodule("proj")
        index = torch.arange(SIDE, device=device)
        centre = index.clamp(WINDOW // 2, SIDE - 1 - WINDOW // 2)
        near = (index - centre[:, None]).abs() <= WINDOW // 2
        self.mask = torch.kron(near, near)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(len(x), SIDE * SIDE, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        return self.proj(functional.scaled_dot_product_attention(q, k, v, self.mask).transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = natten.NeighborhoodAttention2D(WIDTH, HEADS, WINDOW)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def train(model: nn.Module) -> Tensor:
    """Smooth images with noise: a pixel's neighbours know more about it than it does itself."""
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for _ in range(STEPS):
        clean = functional.interpolate(torch.randn(8, 3, 2, 2, device=device), SIDE, mode="bilinear").movedim(1, -1)
        loss = functional.mse_loss(model(clean + torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


torch.manual_seed(0)
sparse = nn.Sequential(nn.Linear(3, WIDTH), Block(), Block(), nn.Linear(WIDTH, 3)).to(device)
dense = copy.deepcopy(sparse)
for block in dense:
    if isinstance(block, Block):
        block.attention = DenseAttention(block.attention)

ours, theirs = train(sparse), train(dense)
print("step     natten      dense")
for step in (*range(0, STEPS, 10), STEPS - 1):
    print(f"{step:4} {ours[step]:10.6f} {theirs[step]:10.6f}")
torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
print(f"The curves differ by at most {(ours / theirs - 1).abs().max():.1e} of the loss, on {device}.")
