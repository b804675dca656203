"""The choice between the kernel families of latent attention. No other module knows that there are several."""

from __future__ import annotations

from ..._common.families import Run, report
from . import portable
from .problem import LatentProblem


def forward(problem: LatentProblem) -> Run:
    """Return `run(tensors, out, lse, max_logits, stream)`."""
    chosen = portable.prepare(problem)
    report("latent attention", chosen)
    return chosen.run
