"""Attention weights from the three ops, with their gradient, beside plain PyTorch."""

from pathlib import Path

import torch
from kernels import get_local_kernel

lab = get_local_kernel(Path(__file__).resolve().parent)  # after `scripts/run build kernel-lab`
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)
queries, keys = torch.randn(100, 16, device=device, requires_grad=True), torch.randn(100, 16, device=device)
future = torch.full((100, 100), -torch.inf, device=device).triu(1)

ours = lab.row_softmax(lab.vector_add(queries @ lab.transpose(keys), future))
theirs = torch.softmax(queries @ keys.T + future, dim=1)
gradients = [torch.autograd.grad(weights.square().sum(), queries)[0] for weights in (ours, theirs)]

print(f"On {device}, the weights differ by {(ours - theirs).abs().max():.1e},", end=" ")
print(f"and the gradients by {(gradients[0] - gradients[1]).abs().max():.1e}.")
