"""The choice between the kernel families of latent attention. No other module knows that there are several."""

from __future__ import annotations

from functools import partial

from ..._common import trust
from ..._common.families import Run
from . import hopper, portable
from .problem import LatentProblem
from .sample import sample

_SAMPLE = partial(sample, hopper, portable)


def forward(problem: LatentProblem) -> Run:
    """Return `run(tensors, out, lse, max_logits, stream)`."""
    return trust.prefer("latent attention", hopper.prepare(problem), portable.prepare(problem), _SAMPLE, problem.device)
