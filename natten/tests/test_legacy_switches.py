"""The top-level switches and questions of NATTEN 0.17 and before."""

import pytest
import torch
from support import assert_same_bits


@pytest.fixture(autouse=True)
def _fresh_settings(kernel, monkeypatch):
    monkeypatch.setattr(kernel.context, "_settings", kernel.context._Settings())


def test_programs_are_sent_to_the_fused_path(kernel):
    assert kernel.is_fused_na_enabled() and kernel.is_fna_enabled()
    for has in (kernel.has_fused_na, kernel.has_fna, kernel.has_half, kernel.has_bfloat):
        assert has() is has(0) is has(device_index=None) is True
    for has in (kernel.has_gemm, kernel.has_tf32_gemm, kernel.has_fp32_gemm, kernel.has_fp64_gemm):
        assert has() is has(0) is False
    assert kernel.has_cuda() is torch.cuda.is_available()


@pytest.mark.parametrize(
    ("name", "verb"),
    [("fused_na", "fused_na"), ("fna", "fused_na"), ("tiled_na",) * 2, ("gemm_na",) * 2, ("tf32_in_gemm_na", "tf32")],
)
def test_a_switch_remembers_and_changes_no_result(kernel, name, verb):
    use, enabled = getattr(kernel, f"use_{name}"), getattr(kernel, f"is_{name}_enabled")
    layer, x = kernel.NeighborhoodAttention1D(8, 2, 3, rel_pos_bias=True), torch.randn(1, 6, 8)
    before = layer(x)
    for switch, expected in [
        (lambda: use(mode=False), False),
        (use, True),
        (getattr(kernel, f"disable_{verb}"), False),
        (getattr(kernel, f"enable_{verb}"), True),
    ]:
        switch()
        assert enabled() is expected
        assert_same_bits(layer(x), before)
    assert torch.get_float32_matmul_precision() == "highest"


def test_use_fused_na_sets_kv_parallelism_too(kernel):
    kernel.use_fused_na(True, kv_parallel=False, use_flex_attention=True)
    assert kernel.is_fused_na_enabled() and not kernel.is_kv_parallelism_in_fused_na_enabled()
    kernel.use_fused_na()
    assert kernel.is_kv_parallelism_in_fused_na_enabled()


def test_the_autotuners_settings(kernel):
    def settings():
        kinds = "enabled_for_forward", "enabled_for_backward", "thorough_for_forward", "thorough_for_backward"
        return [getattr(kernel, f"is_autotuner_{kind}")() for kind in kinds]

    assert not kernel.is_autotuner_enabled()
    kernel.use_autotuner(backward_pass=True, thorough_mode_forward=True, steps_forward=5)
    assert kernel.is_autotuner_enabled() and settings() == [False, True, True, False]
    kernel.enable_autotuner()
    assert settings() == [True, True, True, False]
    kernel.disable_autotuner()
    assert not kernel.is_autotuner_enabled() and not any(settings())
