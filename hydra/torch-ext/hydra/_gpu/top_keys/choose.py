"""The choice between the kernel families that score keys. No other module knows that there are several."""

from __future__ import annotations

from functools import partial

from ..._common import trust
from ..._common.families import Run
from . import hopper, portable
from .records import Call
from .sample import sample

_SAMPLE = partial(sample, hopper, portable)


def passes(call: Call, max_members: int) -> Run:
    """Return `run(indexer, max_keys, lists, stream)`."""
    specialised = hopper.prepare(call, max_members)
    return trust.prefer("top_keys", specialised, portable.prepare(call, max_members), _SAMPLE, call.device)
