"""Neighborhood attention in 1, 2 and 3 dimensions: an independent implementation of NATTEN's API."""

import sys as _sys

from . import context, functional, layers, modules
from ._call import schedules as types
from ._call.schedules import KernelSchedule
from ._compatibility import (
    enable_fused_na,
    has_bfloat,
    has_cuda,
    has_fna,
    has_fp32_gemm,
    has_fp64_gemm,
    has_fused_na,
    has_gemm,
    has_half,
    has_tf32_gemm,
    use_fused_na,
    use_gemm_na,
)
from ._sharded.attention import sharded_na
from .context import (
    allow_flex_compile,
    allow_flex_compile_backprop,
    are_deterministic_algorithms_enabled,
    disable_flex_compile,
    disable_flex_compile_backprop,
    get_memory_usage_preference,
    is_flex_compile_allowed,
    is_flex_compile_backprop_allowed,
    is_kv_parallelism_in_fused_na_enabled,
    is_memory_usage_default,
    is_memory_usage_strict,
    is_memory_usage_unrestricted,
    set_memory_usage_preference,
    use_deterministic_algorithms,
    use_kv_parallelism_in_fused_na,
)
from .functional import attention, merge_attentions, na1d, na2d, na3d, neighborhood_attention_generic
from .modules import NeighborhoodAttention1D, NeighborhoodAttention2D, NeighborhoodAttention3D

# This is the release of NATTEN whose API the package has, for programs that ask for a minimum.
__version__ = "0.21.7"
# Programs read this to learn whether fused kernels are there.
HAS_LIBNATTEN = True
# NATTEN's enum is in `natten.types`. A file of that name would hide the standard library's from a program that has a
# build's folder on its path.
_sys.modules[f"{__name__}.types"] = types

__all__ = [
    "HAS_LIBNATTEN",
    "KernelSchedule",
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "__version__",
    "allow_flex_compile",
    "allow_flex_compile_backprop",
    "are_deterministic_algorithms_enabled",
    "attention",
    "context",
    "disable_flex_compile",
    "disable_flex_compile_backprop",
    "enable_fused_na",
    "functional",
    "get_memory_usage_preference",
    "has_bfloat",
    "has_cuda",
    "has_fna",
    "has_fp32_gemm",
    "has_fp64_gemm",
    "has_fused_na",
    "has_gemm",
    "has_half",
    "has_tf32_gemm",
    "is_flex_compile_allowed",
    "is_flex_compile_backprop_allowed",
    "is_kv_parallelism_in_fused_na_enabled",
    "is_memory_usage_default",
    "is_memory_usage_strict",
    "is_memory_usage_unrestricted",
    "layers",
    "merge_attentions",
    "modules",
    "na1d",
    "na2d",
    "na3d",
    "neighborhood_attention_generic",
    "set_memory_usage_preference",
    "sharded_na",
    "types",
    "use_deterministic_algorithms",
    "use_fused_na",
    "use_gemm_na",
    "use_kv_parallelism_in_fused_na",
]
