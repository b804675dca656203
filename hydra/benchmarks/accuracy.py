"""Compare hydra's error against fp64 with SDPA's, on activations from `capture_activations.py`."""

import argparse
import sys
from pathlib import Path

import _tool
import torch
from judges import reference
from peers import Attention
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

MAX_RATIO = 2.0
DECODE_STEPS = 64


def prefill(attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v)


def decode(attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One step at each of many positions, spread over the text."""
    lengths = torch.linspace(2, k.shape[2], DECODE_STEPS).int().tolist()
    return torch.cat([attention(q[:, :, n - 1 : n], k[:, :, :n], v[:, :, :n]) for n in lengths], 2)


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def errors(output: Tensor, exact: Tensor) -> Tensor:
    """The RMS error and the largest error."""
    return torch.stack([(output - exact).square().mean().sqrt(), (output - exact).abs().max()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("activations", type=Path)
    parser.add_argument("--repo", type=Path, default=_tool.KERNEL, help="the kernel's folder, or a build of it")
    args = parser.parse_args()
    if not args.activations.is_file():
        parser.error(f"activations: {args.activations} is not a file")
    hydra = _tool.load(args.repo).hydra
    device = "cuda" if torch.cuda.is_available() else "cpu"

    table = Table(
        "layer", "dtype", "phase", "RMS", "SDPA RMS", "ratio", "max", "SDPA max", "ratio", box=box.SIMPLE_HEAD
    )
    ratios = []
    for layer, captured in torch.load(args.activations, map_location=device, weights_only=True).items():
        for dtype in ("bfloat16", "float16"):
            qkv = [x.to(getattr(torch, dtype)) for x in captured]
            for phase in (decode, prefill):
                exact = phase(lambda q, k, v: reference(q, k, v)[0], *qkv)
                ours, theirs = errors(phase(hydra, *qkv), exact), errors(phase(sdpa, *qkv), exact)
                ratios.append(ours / theirs)
                cells = [
                    cell for a, b in zip(ours, theirs, strict=True) for cell in (f"{a:.2e}", f"{b:.2e}", f"{a / b:.2f}")
                ]
                table.add_row(str(layer), dtype, phase.__name__, *cells)
    worst = torch.stack(ratios).max().item()
    Console(width=200).print(
        torch.cuda.get_device_name() if device == "cuda" else "CPU", table, f"worst ratio {worst:.2f}"
    )
    if not worst <= MAX_RATIO:
        sys.exit(f"error: hydra's error is more than {MAX_RATIO:g} times SDPA's")


if __name__ == "__main__":
    main()
