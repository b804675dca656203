"""Argument checks. They read metadata only, and Dynamo must be able to trace them.

An eager call skips them when its signature has passed before: `_dispatch.attend` must list all that they depend on.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LENGTH_DTYPES = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
MAX_HEAD_DIM = 256
# Positions are int32 on the device, where a position plus a window must not overflow.
MAX_TOKENS = 2**29
FLOAT32_MIN, FLOAT32_MAX = 1.2e-38, 3.4e38


class Options(NamedTuple):
    """The scalar arguments, normalised."""

    causal: bool
    window: int  # 0: none
    pinned: int  # `sink_tokens`, or 0 without a window
    scale: float
    softcap: float  # 0: none
    return_lse: bool


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    window: int | None,
    pinned: int,
    scale: float | None,
    softcap: float | None,
    return_lse: bool,
) -> Options:
    batch, heads, head_dim = _check_qkv(q, k, v)
    if lengths is not None:
        _check_vector("kv_lengths", lengths, LENGTH_DTYPES, batch, "batch row", q)
    if sinks is not None:
        _check_vector("sink_logits", sinks, (*FLOAT_DTYPES, torch.float64), heads, "query head", q)
    _refuse_gradients([("q", q), ("k", k), ("v", v), ("sink_logits", sinks)])

    if not isinstance(causal, bool):
        raise TypeError(f"is_causal must be a bool, got {type(causal).__name__}")
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be a bool, got {type(return_lse).__name__}")
    window = 0 if window is None else _count("sliding_window", window, 1)
    pinned = _count("sink_tokens", pinned, 0)
    scale = head_dim**-0.5 if scale is None else _number("scale", scale)
    if softcap is not None:
        softcap = _number("softcap", softcap)
        if softcap < FLOAT32_MIN:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return Options(causal, window, pinned if window else 0, scale, softcap or 0.0, return_lse)


def check_states(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    outputs, lses = _tensor_list("outputs", outputs), _tensor_list("lses", lses)
    if len(outputs) != len(lses):
        raise ValueError(f"lses must hold one tensor for each of the {len(outputs)} outputs, got {len(lses)}")
    first = outputs[0]
    _check_leader("outputs[0]", first)
    if first.dim() == 0 or first.shape[-1] == 0:
        raise ValueError(f"outputs[0] must have shape [..., D] with D of at least 1, got {list(first.shape)}")
    for kind, tensors, shape, dtype in (
        ("outputs", outputs, first.shape, first.dtype),
        ("lses", lses, first.shape[:-1], torch.float32),
    ):
        named = [(f"{kind}[{i}]", tensor) for i, tensor in enumerate(tensors)]
        for name, tensor in named:
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
            if tensor.dtype != dtype:
                raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
            if tensor.device != first.device:
                raise ValueError(f"{name} must be on {first.device} like outputs[0], got {tensor.device}")
        _refuse_gradients(named)
    return outputs, lses


def check_plain(named: Sequence[tuple[str, Tensor | None]]) -> None:
    """For eager calls. A subclass that intercepts operators, such as DTensor, has no memory of its own to launch on."""
    for name, tensor in named:
        if tensor is not None and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} must be a plain tensor, got a {type(tensor).__name__}")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            raise _not_dense(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have shape [batch, heads, tokens, head_dim], got {list(tensor.shape)}")
    _check_leader("q", q)
    dtype, device = q.dtype, q.device
    for name, tensor in (("k", k), ("v", v)):
        if tensor.dtype is not dtype:
            raise TypeError(f"{name} must have q's dtype {dtype}, got {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} must be on q's device {device}, got {tensor.device}")

    batch, heads, queries, head_dim = q.shape
    kv_batch, kv_heads, keys, kv_dim = kv_shape = k.shape
    if head_dim % 8 or not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q must have a head dim that is a multiple of 8 up to {MAX_HEAD_DIM}, got {head_dim}")
    if kv_batch != batch or kv_dim != head_dim:
        raise ValueError(f"k must have q's batch {batch} and head dim {head_dim}, got shape {list(kv_shape)}")
    if v.shape != kv_shape:
        raise ValueError(f"v must have k's shape {list(kv_shape)}, got {list(v.shape)}")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} heads of k and v")
    if keys > MAX_TOKENS:
        raise ValueError(f"k must have at most {MAX_TOKENS} tokens, got {keys}")
    if queries * (heads // kv_heads) > MAX_TOKENS:
        raise ValueError(f"q must have at most {MAX_TOKENS} rows (tokens x query heads) per KV head")
    return batch, heads, head_dim


def _check_leader(name: str, tensor: Tensor) -> None:
    """The tensor whose dtype and device the others must share."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be bfloat16, float16 or float32, got {tensor.dtype}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} must be on a CUDA device or the CPU, got {tensor.device}")


def _check_vector(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], size: int, per: str, q: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        raise _not_dense(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {dtypes}, got {tensor.dtype}")
    if tensor.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], one value per {per}, got {list(tensor.shape)}")
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device {q.device}, got {tensor.device}")


def _tensor_list(name: str, value: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(value, Tensor) and value.dim() > 0:
        value = value.unbind(0)
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list or tuple of tensors, or a stack of them, got {type(value).__name__}")
    if not value:
        raise ValueError(f"{name} must hold at least one tensor")
    for i, tensor in enumerate(value):
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            raise _not_dense(f"{name}[{i}]", tensor)
    return list(value)


def _not_dense(name: str, value: object) -> TypeError:
    got = "a sparse or nested one" if isinstance(value, Tensor) else type(value).__name__
    return TypeError(f"{name} must be a dense tensor, got {got}")


def _count(name: str, value: int, least: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return min(value, 2 * MAX_TOKENS)


def _number(name: str, value: float) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -FLOAT32_MAX < value < FLOAT32_MAX:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def _refuse_gradients(named: Sequence[tuple[str, Tensor | None]]) -> None:
    for name, tensor in named:
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name} requires grad, but hydra has no backward pass: call it under torch.no_grad(), or detach {name}"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but hydra has no forward-mode gradients")
