# Generated from common/ranks.py by `scripts/run sync`. Edit that file, not this one.
"""A process group, and how its ranks make sure that they are making the same call.

A collective whose ranks differ in its size hangs or corrupts memory, and so does one that a rank skips because it has
raised. So a call begins with one whose size is fixed, and which a rank joins even if its arguments are wrong.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

# This holds each thing that must be the same on all ranks, under its name in an error message.
Terms = dict[str, str]

# Other ranks repeat these kinds of error. Any other reaches them as a `RuntimeError`.
ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, NotImplementedError)}
FAILED = -1  # A rank whose checks raised sends this in place of a length.


class Ranks:
    """A process group, with this process's place in it. Ranks count within the group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
                raise ValueError(f"group must include this process, which has global rank {dist.get_rank()}")
            raise TypeError(f"group must be a process group or None, got {type(group).__name__}")
        self.group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))

    def carrier(self, name: str, x: Tensor) -> torch.device:
        """Return the device from which `x` is sent. gloo's sockets reach only host memory."""
        if x.device.type not in self.backends:
            raise ValueError(f"{name} is on {x.device}, but the group's backends are {self.backends}")
        return torch.device("cpu") if self.backends[x.device.type] == "gloo" else x.device

    def gather(self, x: Tensor) -> Tensor:
        """Return every rank's vector, as the rows of a matrix."""
        rows = x.new_empty(self.size * len(x))
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # That is its old name.
        all_gather(rows, x, group=self.group)
        return rows.view(self.size, len(x))

    def agree(self, describe: Callable[[], tuple[Terms, int]], leader: Any) -> tuple[int, ...]:
        """Return every rank's length. All ranks raise if `describe` raises on any, or gives them different terms.

        Args:
            describe: Checks this rank's arguments, and returns its terms and the length of its share.
            leader: The argument on whose GPU to communicate, if the group cannot do so on the host.
        """
        try:
            terms, length = describe()
        except Exception as error:
            self._compare({"kind": type(error).__name__, "message": str(error)}, FAILED, leader)
            raise
        return self._compare(terms, length, leader)

    def _compare(self, terms: Terms, length: int, leader: Any) -> tuple[int, ...]:
        """Exchange lengths and hashes of the terms. Only if something is wrong do the terms themselves travel."""
        device = self._control_device(leader)
        text = json.dumps(terms).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)
        headers = self.gather(torch.tensor([length, digest, len(text)], device=device))
        lengths, digests, sizes = zip(*headers.tolist())
        if FAILED in lengths or len(set(digests)) > 1:
            padded_text = text.ljust(max(sizes))
            texts = self.gather(torch.tensor(list(padded_text), dtype=torch.uint8, device=device))
            if length != FAILED:  # A rank that failed raises its own error.
                _refuse([json.loads(bytes(row)) for row in texts.tolist()], lengths)
        return lengths

    def _control_device(self, leader: Any) -> torch.device | str:
        if "cpu" in self.backends:
            return "cpu"
        return leader.device if isinstance(leader, Tensor) and leader.is_cuda else "cuda"


def _refuse(everyone: list[Terms], lengths: tuple[int, ...]) -> NoReturn:
    if FAILED in lengths:
        rank = lengths.index(FAILED)
        failure = everyone[rank]
        kind = ERRORS.get(failure["kind"], RuntimeError)
        raise kind(f"on rank {rank}: {failure['message']}")
    first = everyone[0]
    rank, other = next((rank, terms) for rank, terms in enumerate(everyone) if terms != first)
    name = next(name for name in {**first, **other} if first.get(name) != other.get(name))
    raise ValueError(
        f"all ranks must agree on {name}, but rank 0 has {first.get(name)} and rank {rank} has {other.get(name)}"
    )


def tensor_terms(name: str, x: Tensor | None, split: int | None = None) -> Terms:
    """Return a tensor's shape and dtype as terms. Ranks may differ in the size of dim `split`."""
    if x is None:
        return {f"the shape of {name}": "None"}
    shape = ", ".join("*" if dim == split else str(size) for dim, size in enumerate(x.shape))
    return {f"the shape of {name}": f"[{shape}]", f"the dtype of {name}": str(x.dtype)}
