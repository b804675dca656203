"""Filling a patch's halo from the ranks that own its rows, and returning their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from .._call.arguments import Axis
from .._common.ranks import Ranks
from .slabs import patch_of

# These are rows of one tensor, by the peer that they go to or come from.
Messages = dict[int, Tensor]


class Source(NamedTuple):
    """The part of a halo that one rank owns, as in `slabs.Borrowed`, with its indices on the device."""

    rows: int  # How many the message has.
    places: Tensor
    picks: Tensor | None  # None where each row has one place.


class Routes(NamedTuple):
    """One rank's part in an exchange."""

    length: int  # The length of its patch.
    slab: range  # Where its slab is within the patch.
    borrowed: dict[int, Source]  # The parts of its halo, by their owner.
    lent: dict[int, Tensor]  # The rows of its slab that each borrower needs.

    @property
    def idle(self) -> bool:
        """Return whether the slab is the whole patch, and no other rank needs any of it."""
        return len(self.slab) == self.length and not self.lent


@lru_cache(maxsize=256)
def routes_of(axis: Axis, lengths: tuple[int, ...], rank: int, device: torch.device) -> Routes:
    index = partial(torch.tensor, dtype=torch.int64, device=device)
    patches = [patch_of(axis, lengths, each) for each in range(len(lengths))]
    borrowed = {
        owner: Source(len(rows), index(places), index(picks) if len(picks) > len(rows) else None)
        for owner, (rows, places, picks) in patches[rank].halo.items()
    }
    lent = {peer: index(patch.halo[rank].rows) for peer, patch in enumerate(patches) if rank in patch.halo}
    return Routes(patches[rank].length, patches[rank].slab, borrowed, lent)


def connect(ranks: Ranks, slab: Tensor) -> None:
    """Make sure that NCCL has had a first operation, which needs all ranks. An exchange may leave some out.

    `Ranks.agree` was that operation, unless it could run on the host.
    """
    if "cpu" in ranks.backends and ranks.carrier("key", slab).type != "cpu":
        ranks.gather(slab.new_zeros(1, dtype=torch.uint8))


def _padded(routes: Routes, dim: int, slab: Tensor) -> Tensor:
    """Return the slab's patch, with zeros for its halo."""
    return pad(slab, (0, 0) * (slab.ndim - 1 - dim) + (routes.slab.start, routes.length - routes.slab.stop))


def _cropped(routes: Routes, dim: int, patch: Tensor) -> Tensor:
    return patch.narrow(dim, routes.slab.start, len(routes.slab))


class Exchange(torch.autograd.Function):
    """Turns slabs into patches. All ranks must want the gradients of the same slabs."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, routes: Routes, dim: int, *slabs: Tensor) -> tuple[Tensor, ...]:
        ctx.setting = ranks, routes, dim
        outgoing = [{peer: slab.index_select(dim, rows) for peer, rows in routes.lent.items()} for slab in slabs]
        incoming = _swap(ranks, dim, slabs, outgoing, {peer: each.rows for peer, each in routes.borrowed.items()})
        patches = tuple(_padded(routes, dim, slab) for slab in slabs)
        for patch, messages in zip(patches, incoming):
            for peer, (_, places, picks) in routes.borrowed.items():
                rows = messages[peer] if picks is None else messages[peer].index_select(dim, picks)
                patch.index_copy_(dim, places, rows)
        return patches

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ranks, routes, dim = ctx.setting
        _, _, _, *needed = ctx.needs_input_grad
        wanted = {at: grad for at, grad in enumerate(grads) if needed[at]}
        patches = list(wanted.values())
        outgoing = [
            {peer: _borrowed_gradient(patch, dim, each) for peer, each in routes.borrowed.items()} for patch in patches
        ]
        incoming = _swap(ranks, dim, patches, outgoing, {peer: len(rows) for peer, rows in routes.lent.items()})
        sums = {at: _cropped(routes, dim, patch).clone() for at, patch in wanted.items()}
        for total, messages in zip(sums.values(), incoming):
            for peer, rows in routes.lent.items():  # They are in rank order, so the bits repeat.
                total.index_add_(dim, rows, messages[peer])
        return None, None, None, *map(sums.get, range(len(grads)))


def _borrowed_gradient(patch: Tensor, dim: int, source: Source) -> Tensor:
    """Return the gradient of the rows that came from `source`, summed over the places of each."""
    grad = patch.index_select(dim, source.places)
    if source.picks is None:
        return grad
    return _empty_rows(patch, dim, source.rows).zero_().index_add_(dim, source.picks, grad)


def _swap(
    ranks: Ranks, dim: int, templates: Sequence[Tensor], outgoing: list[Messages], expected: dict[int, int]
) -> list[Messages]:
    """Send each template's messages, and return the `expected` number of rows like it from each peer."""
    device = templates[0].device
    carrier = ranks.carrier("key", templates[0])
    global_ranks = dist.get_process_group_ranks(ranks.group or dist.group.WORLD)  # Operations take global ranks.
    operations = []
    incoming = []
    for tag, (template, messages) in enumerate(zip(templates, outgoing)):
        received = {
            peer: messages[peer] if peer == ranks.rank else _empty_rows(template, dim, count, carrier)
            for peer, count in expected.items()
        }
        sent = {peer: x.to(carrier).contiguous() for peer, x in messages.items() if peer != ranks.rank}
        operations += [
            dist.P2POp(function, x, global_ranks[peer], ranks.group, tag)
            for function, batch in ((dist.irecv, received), (dist.isend, sent))
            for peer, x in batch.items()
            if peer != ranks.rank and x.numel()
        ]
        incoming.append(received)
    # They go as one batch, in which NCCL needs no order between sends and receives.
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    return [{peer: x.to(device) for peer, x in messages.items()} for messages in incoming]


def _empty_rows(template: Tensor, dim: int, count: int, device: torch.device | None = None) -> Tensor:
    return template.new_empty(
        (*template.shape[:dim], count, *template.shape[dim + 1 :]), device=device or template.device
    )
