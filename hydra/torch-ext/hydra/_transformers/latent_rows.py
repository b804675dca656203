"""The calls of hydra on transformers' latent cache, which keeps a row's two parts in two tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._api.sparse import sparse_attention
from .._call.checks import Names
from .._call.latent import LatentOptions, LatentTensors
from .._call.latent_checks import check_lists, check_placement, check_rows, named_tensors
from .._call.scalars import positive
from .._route.latent import attend, attend_unpaged
from .keywords import Softmax
from .plans import Band, Selection


class Rows(NamedTuple):
    """The methods take a query's two parts as `[B, T, H, dim]`, and return the mix of latents in that form."""

    latent: Tensor  # These two are `[B, keys, dim]`.
    rope: Tensor  # Some models have no rotary dims.

    def attend_band(self, q: Tensor, q_rope: Tensor, band: Band, softmax: Softmax) -> Tensor:
        rotates = self.rope.shape[2] > 0
        return attend_unpaged(
            q,
            self.latent,
            value_dim=q.shape[3],
            scale=softmax.scale,
            q_rope=q_rope if rotates else None,
            cache_rope=self.rope if rotates else None,
            kv_lengths=None if band.ends is None else band.ends.to(q.device),
            cache_leftpad=None if band.starts is None else band.starts.to(q.device),
            causal=band.causal,
            sink_logits=softmax.sink_logits,
        )

    def attend_selection(self, q: Tensor, q_rope: Tensor, selection: Selection, softmax: Softmax) -> Tensor:
        """The selection serves as a list, so no key is copied."""
        order = selection.order[:, :, :, 0].to(q.device).expand(-1, q.shape[1], -1)
        return self.attend_lists(q, q_rope, order, softmax, lengths=selection.counts.to(q.device))

    def attend_lists(
        self, q: Tensor, q_rope: Tensor, indices: Tensor, softmax: Softmax, lengths: Tensor | None = None
    ) -> Tensor:
        rotates = self.rope.shape[2] > 0
        tensors = LatentTensors(
            q=q,
            cache=self.latent.flatten(0, 1),
            q_rope=q_rope if rotates else None,
            cache_rope=self.rope.flatten(0, 1) if rotates else None,
            indices=self.through_all_rows(indices),
            list_lengths=lengths,
            sink_logits=softmax.sink_logits,
        )
        out: Tensor = attend(parse_lists, tensors, (softmax.scale,))[0]
        return out

    def train_lists(self, q: Tensor, q_rope: Tensor, indices: Tensor, softmax: Softmax) -> Tensor:
        """The backward pass takes whole rows, so this copies them."""
        out: Tensor = sparse_attention(
            torch.cat([q, q_rope], 3).flatten(0, 1),
            torch.cat([self.latent, self.rope], 2).flatten(0, 1),
            self.through_all_rows(indices).flatten(0, 1),
            value_dim=q.shape[3],
            scale=softmax.scale,
            sink_logits=softmax.sink_logits,
        )
        return out.unflatten(0, q.shape[:2])

    def through_all_rows(self, indices: Tensor) -> Tensor:
        """Return lists `[B, T, count]` whose keys are numbered through the whole batch."""
        batch, keys, _ = self.latent.shape
        if batch == 1:
            return indices
        firsts = torch.arange(batch, dtype=torch.int32, device=indices.device)[:, None, None] * keys
        return torch.where(indices < 0, indices, indices + firsts)

    def means(self, wanted: Tensor) -> Tensor:
        """Return the mean latent of each batch row that wants it, and read no other row. A query of zeros gives it."""
        batch, keys, rank = self.latent.shape
        q = self.latent.new_zeros((batch, 1, 1, rank))
        lengths = wanted.int() * keys
        return attend_unpaged(q, self.latent, value_dim=rank, scale=1.0, kv_lengths=lengths, causal=False)[:, 0, 0]


def parse_lists(tensors: LatentTensors, scale: Any) -> tuple[LatentOptions, Names]:
    rank = tensors.q.shape[3]
    check_placement(named_tensors(tensors, {}))
    check_lists(tensors, tensors.q.shape[:2], {})
    check_rows(tensors, rank, {})
    return LatentOptions(positive("scaling", scale, 1.0), value_dim=rank), {}
