"""Judging results against the reference in fp64."""

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from peers import Sizes
from torch import Tensor

from hub_kernels.bench import WrongResult

# From the source, so that the build under test does not judge itself.
reference = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "torch-ext/natten/_reference.py")))

# Of a token's norm, or of the RMS of those if that is larger. Rounding to bf16 costs about a third of its limit.
MAX_TOKEN_ERROR = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 2e-5}
# In 8 bits, a token is off by about 0.035, and the worst of a million by up to 0.08.
MAX_ROUNDED_TOKEN_ERROR = 0.1
REFERENCE_PAIRS = 2**28  # scores that the reference holds at once


class Sample:
    """The first head of the first batch row and the last of the last, as a batch with one head.

    With a bias table it is the last head of every batch row, since the table's gradient is a sum over them. Tokens are
    still judged in two: among many more, the rounding of the output alone takes some query's gradient to the limit.
    """

    def __init__(self, like: Tensor, head_dim: int, biased: bool) -> None:
        self.like, self.head_dim, self.biased = like, head_dim, biased
        batch, last = len(like), like.shape[head_dim] - 1
        self.picks = [(row, last) for row in range(batch)] if biased else sorted({(0, 0), (batch - 1, last)})
        self.rows = [row for row, _ in self.picks]

    def is_table(self, x: Tensor) -> bool:
        return self.biased and x.ndim < self.like.ndim

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_table(x):
            return x[-1:].double()
        return torch.cat([x[row, None].narrow(self.head_dim, head, 1) for row, head in self.picks]).double()

    def whole_shape(self, sample: Tensor) -> list[int]:
        """Of the tensor that `sample` is taken from."""
        heads = self.like.shape[self.head_dim]
        if self.is_table(sample):
            return [heads, *sample.shape[1:]]
        shape = [len(self.like), *sample.shape[1:]]
        shape[self.head_dim] = heads
        return shape

    def judge(self, expected: Sequence[Tensor], rounded: bool = False) -> Callable[[Any], float]:
        dtype = self.like.dtype
        limit = MAX_ROUNDED_TOKEN_ERROR if rounded else MAX_TOKEN_ERROR[dtype]

        def error(results: Any) -> float:
            worst = 0.0
            for got, wanted in zip([results] if isinstance(results, Tensor) else results, expected, strict=True):
                if list(got.shape) != self.whole_shape(wanted) or got.dtype != dtype or not got.isfinite().all():
                    raise WrongResult(f"got {got.dtype} {list(got.shape)}, which must be finite and like the inputs")
                got, wanted = self(got)[[0, -1]], wanted[[0, -1]]
                norms = wanted.norm(dim=-1)
                scale = norms.clamp(min=norms.square().mean().sqrt())
                worst = max(worst, ((got - wanted).norm(dim=-1) / scale).max().item())
            if worst > limit:
                raise WrongResult(f"a token is off by {worst:.2g} of its norm; the limit is {limit}")
            return worst

        return error


def dense(
    operands: Sequence[Tensor], grad: Tensor | None, geometry: Sequence[Sizes], padding: Tensor | None, circular: bool
) -> list[Tensor]:
    """The output for q, k, v and any additional ones or bias table, and then their gradients if there is a `grad`."""
    q, k, v, *more = (x.requires_grad_(grad is not None) for x in operands)
    additional, table = (more, []) if len(more) == 2 else ([], more)
    grid, tokens, outputs = q.shape[1:-2], q.shape[1:-2].numel(), []
    for queries in torch.arange(tokens, device=q.device).split(max(REFERENCE_PAIRS // (len(q) * tokens), 1)):
        window = *geometry, False, queries, circular
        mask = reference.neighborhood_mask(grid, *window)
        keys = mask.any(0).nonzero().flatten()
        out, _ = reference.masked_attention(
            *(x.flatten(1, -3)[:, chosen] for x, chosen in ((q, queries), (k, keys), (v, keys))),
            mask[:, keys],
            None,
            *additional,
            bias=reference.position_bias(*table, grid, *window)[..., keys] if table else None,
            key_padding_mask=None if padding is None else padding.flatten(1)[:, keys],
        )
        if grad is not None:
            out.backward(grad.flatten(1, -3)[:, queries])
        outputs.append(out.detach())
    return [torch.cat(outputs, 1).unflatten(1, grid), *(x.grad for x in operands if x.grad is not None)]
