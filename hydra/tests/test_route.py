"""How often a call is checked and planned, and the switch that prints its plan."""

from unittest.mock import Mock

import pytest
import torch
from common.loading import forget_calls, internal
from support import flip, random_qkv


def test_a_warm_training_call_is_checked_once(kernel, portable_device, monkeypatch):
    q, k, v = (x.requires_grad_() for x in random_qkv(portable_device, queries=5, keys=20, dim=16))
    forget_calls(kernel, monkeypatch.setattr)
    checks = internal(kernel, "_call.checks")
    monkeypatch.setattr(checks, "_check_qkv", Mock(wraps=checks._check_qkv))
    for _ in range(3):
        kernel.hydra(q, k, v, scale=0.321).sum().backward()
        kernel.flash_attn_func(flip(q), flip(k), flip(v), softmax_scale=0.321).sum().backward()
    assert checks._check_qkv.call_count == 2
    checks._check_qkv.reset_mock()
    kernel.hydra(q, k, v, scale=0.654).sum().backward()
    assert checks._check_qkv.call_count == 1 and q.grad.any()


def test_a_cache_without_a_backward_pass_is_refused_after_it_has_served(kernel, portable_device):
    q, k, v = random_qkv(portable_device, keys=20, dim=16)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    q.requires_grad_()
    with torch.no_grad():
        kernel.hydra(q, k, v)
        kernel.hydra(q, k, v)
    with pytest.raises(NotImplementedError, match=r"^q requires grad"):
        kernel.hydra(q, k, v)


def test_plans_are_printed_once_and_only_on_request(kernel, triton_device, monkeypatch, capsys):
    q, k, v = random_qkv(triton_device, keys=30, dim=24, dtype=torch.float32)
    internal(kernel, "_common.families")._print_once.cache_clear()
    kernel.hydra(q, k, v)
    assert not capsys.readouterr().err
    monkeypatch.setenv("HYDRA_PRINT_PLANS", "1")
    for keys in (27, 28, 29):
        kernel.hydra(q, k[:, :, :keys], v[:, :, :keys])
    chosen, declined, config = capsys.readouterr().err.splitlines()
    assert chosen == "hydra forward: the portable kernels"
    assert declined.startswith("  not the Hopper kernels: the")
    assert "block_m=" in config and "'size': 24" in config
