"""Attention for serving and training LLMs."""

import sys
from typing import TYPE_CHECKING, Any

from . import layers
from ._api import flash as _flash
from ._api import flash3, vllm
from ._api.attention import hydra, merge_states
from ._api.flash import flash_attn_func, flash_attn_with_kvcache
from ._api.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from ._api.flash_packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._api.sparse import sparse_attention, write_latent_cache
from ._api.top_keys import top_keys
from ._resident.cache import ResidentCache
from ._sharded.decode import sharded_decode
from ._transformers import transformers_cache, use_in_transformers
from ._warm_up import warm_up

if TYPE_CHECKING:
    from ._api.flash import flash_attn_varlen_func

__all__ = [
    "ResidentCache",
    "flash3",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "hydra",
    "layers",
    "merge_states",
    "sharded_decode",
    "sparse_attention",
    "top_keys",
    "transformers_cache",
    "use_in_transformers",
    "vllm",
    "warm_up",
    "write_latent_cache",
]


def __getattr__(name: str) -> Any:
    """Return `flash_attn_varlen_func`, and register hydra's own functions when it is transformers that asks for it.

    transformers would wrap any kernel that has this function in code that drops masks. Its look-up is the only moment
    at which a kernel learns its name there, and it comes even if the kernel was loaded long before.
    """
    if name != "flash_attn_varlen_func":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    caller = sys._getframe().f_back
    if caller is not None and str(caller.f_globals.get("__name__")).startswith("transformers."):
        from ._transformers.registry import notice

        notice(caller)
    return _flash.flash_attn_varlen_func


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
