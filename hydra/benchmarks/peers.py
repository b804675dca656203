"""Other implementations of causal attention, for one query, a few, or a whole prefill."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def last_keys(x: Tensor, window: int | None) -> Tensor:
    return x if window is None else x[:, :, -window:]


def decode_peers(batch: int, window: int | None, device: torch.device, compiled: bool) -> dict[str, Attention]:
    """None of them needs a mask: a window is a slice of the cache."""
    peers = _sdpa_backends(device, lambda q, k, v: scaled_dot_product_attention(q, k, v, enable_gqa=True))
    if compiled:
        peers["FlexAttention"] = _compile(lambda q, k, v: flex_attention(q, k, v, enable_gqa=True))
        peers["torch.compile"] = _compile(_plain_decode)
    if device.type == "cuda" and batch == 1 and find_spec("flashinfer"):
        peers["FlashInfer"] = _flashinfer_decode

    def sliced(peer: Attention) -> Attention:
        return lambda q, k, v: peer(q, last_keys(k, window), last_keys(v, window))

    return peers if window is None else {name: sliced(peer) for name, peer in peers.items()}


def draft_peers(drafts: int, keys: int) -> dict[str, Attention]:
    mask = causal_lower_right(drafts, keys)
    return {"SDPA": lambda q, k, v: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)}


def prefill_peers(tokens: int, window: int | None, device: torch.device, compiled: bool) -> dict[str, Attention]:
    def sees(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (query - key < window)

    @cache
    def dense_mask() -> Tensor | None:
        index = torch.arange(tokens, device=device)
        return None if window is None else sees(None, None, index[:, None], index)

    @cache
    def block_mask() -> BlockMask:
        return create_block_mask(sees, None, None, tokens, tokens, device=device)

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, dense_mask(), is_causal=window is None, enable_gqa=True)

    peers = _sdpa_backends(device, sdpa)
    if window is not None:
        peers.pop("Flash SDPA", None)  # takes no mask
    if compiled:
        flex = _compile(lambda q, k, v, mask: flex_attention(q, k, v, block_mask=mask, enable_gqa=True))
        peers["FlexAttention"] = lambda q, k, v: flex(q, k, v, block_mask())
    return peers


def _sdpa_backends(device: torch.device, sdpa: Attention) -> dict[str, Attention]:
    """Selecting a backend costs host time, so SDPA's own choice runs too: it is the fair peer on the call clock."""
    if device.type != "cuda":
        return {"SDPA": sdpa}
    return {
        "cuDNN SDPA": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa),
        "Flash SDPA": sdpa_kernel(SDPBackend.FLASH_ATTENTION)(sdpa),
        "default SDPA": sdpa,
    }


def _compile(function: Callable[..., Any]) -> Callable[..., Tensor]:
    # Every workload is a new shape, and past this limit Dynamo would give up.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(function, dynamic=False, fullgraph=True)


def _plain_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q.view(*k.shape[:2], -1, q.shape[-1]) @ k.mT
    return ((scores.float() * q.shape[-1] ** -0.5).softmax(-1).to(v.dtype) @ v).view(*q.shape[:3], -1)


def _flashinfer_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flashinfer import single_decode_with_kv_cache

    return single_decode_with_kv_cache(q[0, :, 0], k[0], v[0], kv_layout="HND", use_tensor_cores=True).view(q.shape)
