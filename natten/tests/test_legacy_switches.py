"""The top-level switches and capability queries of NATTEN 0.17 and before."""

import pytest
import torch
from support import assert_same_bits


@pytest.fixture(autouse=True)
def _fresh_settings(kernel, monkeypatch):
    monkeypatch.setattr(kernel.context, "_settings", kernel.context._Settings())


def test_programs_are_sent_to_the_fused_path(kernel):
    for has in (kernel.has_fused_na, kernel.has_fna, kernel.has_half, kernel.has_bfloat):
        assert has() is has(0) is has(device_index=None) is True
    for has in (kernel.has_gemm, kernel.has_tf32_gemm, kernel.has_fp32_gemm, kernel.has_fp64_gemm):
        assert has() is has(0) is False
    assert kernel.has_cuda() is torch.cuda.is_available()


def test_use_fused_na_changes_no_result(kernel):
    layer = kernel.NeighborhoodAttention1D(8, num_heads=2, kernel_size=3, rel_pos_bias=True)
    x = torch.randn(1, 6, 8)
    expected = layer(x)
    for mode in (False, True):
        kernel.use_fused_na(mode)
        kernel.use_gemm_na(mode)
        assert_same_bits(layer(x), expected)


def test_use_fused_na_sets_kv_parallelism(kernel):
    kernel.use_fused_na(True, kv_parallel=False, use_flex_attention=True)
    assert not kernel.is_kv_parallelism_in_fused_na_enabled()
    kernel.use_fused_na()
    assert kernel.is_kv_parallelism_in_fused_na_enabled()
    kernel.use_fused_na(False)
    assert not kernel.is_kv_parallelism_in_fused_na_enabled()
    kernel.enable_fused_na()
    assert kernel.is_kv_parallelism_in_fused_na_enabled()


def test_every_exported_name_exists(kernel):
    assert [name for name in kernel.__all__ if not hasattr(kernel, name)] == []
