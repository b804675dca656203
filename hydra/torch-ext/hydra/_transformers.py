"""`ResidentCache` in transformers. Only `transformers_cache` imports this.

A model hands the new keys to its cache, and the queries to its attention function, but choosing pages needs both. So a
layer of the cache returns the keys with itself attached, and the attention function does all the work.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, get_layer_types_and_kwargs

from ._resident.cache import ResidentCache
from ._resident.checks import check_budget
from ._scalars import flag


class ResidentOffset(int):
    """Tells the mask function, which never sees the cache, that it is ours."""


class Padding(NamedTuple):
    """In place of a mask. The tensors are None if all new tokens are real."""

    window: int | None
    order: Tensor | None = None  # [B, 1, T, 1]: each row's real tokens first
    counts: Tensor | None = None


class Layers(Cache):
    def __bool__(self) -> bool:
        """Phi-3 drops a true cache that holds less than a long prompt."""
        return self.get_seq_length() > 0


class Layer(CacheLayerMixin):
    supports_early_init = False

    def __init__(self, options: dict[str, Any], window: int | None, check_model: Callable[[], None]) -> None:
        super().__init__()
        self.options, self.window, self.check_model = options, window, check_model
        self.seen = 0  # with the padding
        self.resident: ResidentCache
        self.is_initialized: bool

    def lazy_initialization(self, k: Tensor, v: Tensor) -> None:
        batch, heads, _, dim = k.shape
        if not self.is_initialized or (not self.seen and batch != len(self.resident.lengths)):
            self.resident = ResidentCache(batch, heads, dim, **self.options, dtype=k.dtype, device=k.device)
            self.is_initialized = True

    def append(self, k: Tensor, v: Tensor) -> None:
        """Take over the keys and values of an unpadded prompt that went into another cache."""
        self.lazy_initialization(k, v)
        self.resident.append(k, v)
        self.seen += k.shape[2]

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.check_model()
        k = k.view_as(k)
        k.resident_layer = self  # type: ignore[attr-defined]
        return k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: Padding, **options: Any) -> list[Tensor]:
        """The output, and the lse if `options` ask for it."""
        window, order, counts = padding
        if window != self.window:
            raise NotImplementedError(f"the model's mask has the window {window}, but its config says {self.window}")
        q, k = q.to(v.dtype), k.to(v.dtype)  # Under autocast, rotating has widened them.
        self.lazy_initialization(k, v)
        if order is not None:
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
        if q.shape[2] > 1:
            result = self.resident.prefill(q, k, v, counts, sliding_window=self.window, **options)
        else:
            self.resident.append(k, v, counts)
            result = self.resident.attend(q, **options)
        self.seen += q.shape[2]
        results = [result[0], result[1][..., None]] if options["return_lse"] else [result]
        return results if order is None else [x.take_along_dim(order.argsort(2), 2) for x in results]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, ResidentOffset(self.seen)

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self.options["max_tokens"] or -1

    def reset(self) -> None:
        self.seen = 0
        if self.is_initialized:
            self.resident.reset()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a ResidentCache cannot reorder rows or drop tokens, as beam search and assistants do"
        )

    reorder_cache = crop = batch_repeat_interleave = batch_select_indices = refuse


def mask(fallback: str, **given: Any) -> Any:
    if not isinstance(given.get("kv_offset"), ResidentOffset):
        return AttentionMaskInterface()[fallback](**given)
    real, seen, tokens = given.get("attention_mask"), given["kv_offset"], given["q_length"]
    if given.get("use_vmap") or (tokens > 1 and looks_ahead(**given)):
        raise NotImplementedError("a ResidentCache takes causal masks only, and this model asks for another")
    if real is not None and real.shape[1] < seen + tokens:
        raise ValueError(
            f"attention_mask must cover the {seen} cached tokens and {tokens} new ones, got {real.shape[1]}"
        )
    if real is None or (real := real[:, seen : seen + tokens]).all():
        return Padding(given.get("local_size"))
    return Padding(
        given.get("local_size"), real.argsort(dim=1, descending=True, stable=True)[:, None, :, None], real.sum(1)
    )


def looks_ahead(
    mask_function: Callable[..., Tensor], batch_size: int, kv_offset: int, q_length: int, device: Any, **_: Any
) -> bool:
    row = torch.arange(batch_size, device=device)[:, None]
    query = torch.arange(kv_offset, kv_offset + q_length - 1, device=device)
    return bool(mask_function(row, row * 0, query, query + 1).any())


def attention(
    fallback: str, module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, Any]:
    layer, ours = vars(k).pop("resident_layer", None), isinstance(attention_mask, Padding)
    if layer is None and not ours:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return AttentionInterface().get(fallback, eager)(module, q, k, v, attention_mask, **given)
    if not ours:
        raise ValueError("attention_mask must be [batch, tokens] or None for a ResidentCache")
    if layer is None or given.get("dropout") or given.get("position_bias") is not None:
        raise NotImplementedError(
            f"a ResidentCache cannot serve {type(module).__name__}: it changes or reuses keys, or has dropout or a bias"
        )
    sinks = given.get("s_aux")
    options = {"scale": given.get("scaling"), "softcap": given.get("softcap"), "return_lse": sinks is not None}
    out, *lse = layer.attend(q, k, v, attention_mask, **options)
    if sinks is not None:
        out = (out * (lse[0] - sinks[:, None, None]).sigmoid()).to(q.dtype)
    return out.transpose(1, 2).contiguous(), None


def make_cache(model: Any, max_tokens: int | None, offload: bool, **budget: int) -> Cache:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers.PreTrainedModel, got {type(model).__name__}")
    config = model.config.get_text_config(decoder=True)
    kinds = get_layer_types_and_kwargs(config)[0]
    plain = len(kinds) == config.num_hidden_layers and set(kinds) <= {"full_attention", "sliding_attention"}
    if not plain or model.config.is_encoder_decoder or model._is_stateful or not model.is_backend_compatible():
        raise ValueError(
            "model must be a decoder that uses transformers' AttentionInterface, with full or sliding attention and "
            f"keys of its own in every layer, which {type(model).__name__} is not"
        )
    _, tokens, sinks, recent, _ = check_budget(1 if max_tokens is None else max_tokens, **budget)
    if max_tokens is None and tokens > sinks + recent:
        max_tokens = getattr(config, "max_position_embeddings", None)
    check_budget(max_tokens, **budget)
    options = {"max_tokens": max_tokens, "offload": flag("offload", offload)}
    name = switch_attention(model)

    def check_model() -> None:
        if config._attn_implementation != name:
            raise ValueError("the model's attn_implementation has changed: call transformers_cache again")

    def layer(kind: str) -> Layer:
        window = config.sliding_window if kind == "sliding_attention" else None
        if window is None or (max_tokens is not None and window >= max_tokens):
            return Layer(options | budget, window, check_model)
        return Layer(options | {"budget": window, "sink_tokens": 0, "recent_tokens": window}, window, check_model)

    return Layers(layers=[layer(kind) for kind in kinds])


def switch_attention(model: Any) -> str:
    """To functions that leave other caches to transformers. Each loaded revision has a name of its own."""
    fallback = "sdpa" if model._supports_sdpa and not model.config._attn_implementation.endswith("eager") else "eager"
    name = f"{__package__}_resident_{fallback}"
    AttentionInterface.register(name, partial(attention, fallback))
    AttentionMaskInterface.register(name, partial(mask, fallback))
    model.set_attn_implementation(name)
    return name
