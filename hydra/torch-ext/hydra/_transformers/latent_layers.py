"""Finding the layers with latent attention, and keeping them from expanding their cache or storing an indexer's scores.

A layer keeps its own `forward`. Two wrappers do the work: one of its `expand_kv`, and one of its indexer's `forward`.
They belong to the classes and look at a layer's config in each call, so a model holds nothing of hydra's. For a model
on another attention they call transformers' own code.

An attention class gets its wrapper only if its `forward` just hands the results of `expand_kv` on, and the code that
hydra stands in for has a digest that is listed here. Before adding a digest, check that `Latents.attend` or
`indexer.choose` still does what that code does, and that a mask of no keys can still be built.
"""

from __future__ import annotations

import sys
from functools import cache, wraps
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import __version__, logging, masking_utils

from . import indexer, projections
from .attention import attention
from .indexer import Style
from .latent import Latents, can_absorb
from .torch_private import has_hooks
from .vouching import digest, only_hands_on, runs_own_forward

FAMILIES = (
    "axk1",
    "axk2",
    "bailing_hybrid",
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "dots3_note",
    "glm4_moe_lite",
    "glm5_next",
    "glm_moe_dsa",
    "hy_v4",
    "hy_v4_vl",
    "kimi_linear",
    "longcat_flash",
    "minicpm3",
    "mistral4",
    "mistral_large4",
    "youtu",
)
# These are the digests of `expand_kv` with the two functions that make a sparse layer's mask, and without them.
EXPANSIONS = ("d0895a40e30d", "7f3093c1a833")
# These are the digests of an indexer's `forward` with the two functions through which it chooses.
INDEXERS = {
    "748fa6c7cbe7": Style("apply_rotary_pos_emb"),
    "8db2e24b4ebb": Style("apply_rotary_pos_emb_interleave"),
    "cd94f8278c86": Style("apply_rotary_pos_emb_interleave", rotates_last=True, casts_for_norm=True),
}
# The first one's indexer has a copy of the config, which no switch reaches. Those of the others work in another way.
OTHER_INDEXERS = ("dots3_note", "glm5_next", "mistral_large4")
FP8_LINEAR = "35c3d56d497a"  # This is the digest of its `forward`.

_indexer_forwards: dict[type, Any] = {}  # Each wrapped class has the `forward` that it had before.


def extend_latent_layers() -> None:
    """Wrap the classes of the families that have been imported, as that of a model has when it asks for hydra."""
    for name in FAMILIES:
        family = sys.modules.get(f"transformers.models.{name}.modeling_{name}")
        if family is not None:
            extend_family(name, family)
            learn_fp8_linear()


def rebind_indexers(model: torch.nn.Module) -> None:
    """Lead accelerate's hooks to the wrapper. Those of a model on several GPUs have bound an indexer's `forward`."""
    for module in model.modules():
        bound = getattr(module.__dict__.get("_old_forward"), "__func__", None)
        if bound is not None and bound is _indexer_forwards.get(type(module)):
            module.__dict__["_old_forward"] = MethodType(type(module).forward, module)


@cache
def extend_family(name: str, family: ModuleType) -> None:
    for kind in [x for x in vars(family).values() if isinstance(x, type) and issubclass(x, torch.nn.Module)]:
        if "expand_kv" in vars(kind):
            found = digest(vars(kind)["expand_kv"], *mask_makers_of(family)) if only_hands_on(kind.forward) else None
            if found in EXPANSIONS:
                extend_attention(kind, family)
            else:
                warn_of_change(kind, found, consequence="expand their latent cache")
        elif kind.__name__.endswith("Indexer") and name not in OTHER_INDEXERS:
            found = digest(kind.forward, *choosers_of(family))
            if found in INDEXERS:
                extend_indexer(kind, family, INDEXERS[found])
            else:
                warn_of_change(kind, found, consequence="store all their scores")


def warn_of_change(kind: type, found: str | None, consequence: str) -> None:
    detail = f" (digest {found})" if found else ""
    logging.get_logger("transformers").warning(
        f"hydra does not know the code of {kind.__name__} in transformers {__version__}{detail}, so "
        f"such layers {consequence}. The results are right, but long contexts need more time and memory."
    )


@cache
def learn_fp8_linear() -> None:
    try:
        from transformers.integrations.finegrained_fp8 import FP8Linear
    except ImportError:
        return
    if digest(FP8Linear.forward) == FP8_LINEAR:
        projections.FORWARDS[FP8Linear] = FP8Linear.forward


def mask_makers_of(family: ModuleType) -> tuple[Any, ...]:
    build = getattr(family, "build_attention_mask_from_topk", None)
    return () if build is None else (build, getattr(masking_utils, "build_selection_mask", None))


def choosers_of(family: ModuleType) -> tuple[Any, Any]:
    return getattr(family, "select_indexer_tokens", None), getattr(family, "select_topk_indices", None)


def is_on_hydra(module: Any, family: ModuleType) -> bool:
    """Return whether a layer will call hydra's attention function. In `generate_batch` it calls another."""
    return family.ALL_ATTENTION_FUNCTIONS.get(module.config._attn_implementation) is attention


def extend_attention(kind: Any, family: ModuleType) -> None:
    forward = kind.forward
    expand = kind.expand_kv

    @wraps(expand)
    def expand_later(self: Any, kv_nope: Tensor, k_rot: Tensor) -> Any:
        # A subclass, or a later change to the class or the layer, could compute with the keys and values.
        known = type(self) is kind and kind.forward is forward and "expand_kv" not in self.__dict__
        if not (known and is_on_hydra(self, family) and runs_own_forward(self) and can_absorb(self, kv_nope, k_rot)):
            return expand(self, kv_nope, k_rot)
        latents = Latents(self, expand, latent=kv_nope, rope=k_rot)
        return latents, latents

    kind.expand_kv = expand_later


def extend_indexer(kind: Any, family: ModuleType, style: Style) -> None:
    forward = _indexer_forwards[kind] = kind.forward
    select_tokens, select_top = choosers_of(family)

    @wraps(forward)
    def choose_or_forward(self: Any, *args: Any, **given: Any) -> Any:
        # The layers pass everything by keyword.
        known = not args and "past_key_values" not in given and is_on_hydra(self, family)
        unchanged = family.select_indexer_tokens is select_tokens and family.select_topk_indices is select_top
        if not (known and unchanged and indexer.can_choose(self, given["hidden_states"], given["attention_mask"])):
            return forward(self, *args, **given)
        indices: Any = indexer.choose(self, family, style, **given)
        # No list repeats a key, unless other code gets the lists before the layer does, and changes them in place.
        outermost = type(self).forward is choose_or_forward and runs_own_forward(self)
        indices.hydra_distinct = outermost and not has_hooks(self)
        return indices

    kind.forward = choose_or_forward
