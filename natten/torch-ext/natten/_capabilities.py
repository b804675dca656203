"""What programs for NATTEN 0.17 and before ask before they choose a path. No answer depends on `device_index`."""

from __future__ import annotations

from typing import Any

import torch


def has_cuda() -> bool:
    return torch.cuda.is_available()


def has_fused_na(device_index: Any = None) -> bool:
    """True, on the CPU too, where NATTEN had only the unfused operators."""
    return True


def has_half(device_index: Any = None) -> bool:
    """True: every backend takes fp16 and bf16."""
    return True


def has_gemm(device_index: Any = None) -> bool:
    """False: the unfused operators have no GEMM back end to switch to, in any precision."""
    return False


has_fna = has_fused_na
has_bfloat = has_half
has_tf32_gemm = has_fp32_gemm = has_fp64_gemm = has_gemm
