"""Cases whose right values are known without a reference."""

from collections import UserList

import pytest
import torch
from support import assert_same_bits, random_inputs, reference, with_gradients


def seen_by_each(kernel, device, length, **window):
    """With q = 0 and V = I, a query's output is nonzero at the keys that it sees."""
    zeros = torch.zeros(1, length, 1, 16, device=device)
    out = kernel.na1d(zeros, zeros, torch.eye(length, 16, device=device).view_as(zeros), **window)
    seen = [row.nonzero().flatten().tolist() for row in out.view(length, 16)]
    assert seen == [row.nonzero().flatten().tolist() for row in reference.neighborhood_mask([length], **window)]
    return seen


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("window", "stride", "starts"),
    [
        (3, 1, [0, 0, 1, 2, 3, 4, 4]),
        (4, 1, [0, 0, 0, 1, 2, 3, 3]),
        (3, 3, [0, 0, 0, 3, 3, 3, 4]),
        (7, 1, [0, 0, 0, 0, 0, 0, 0]),
    ],
)
def test_borders_shift_the_window(kernel, device, window, stride, starts):
    seen = seen_by_each(kernel, device, 7, kernel_size=window, stride=stride)
    assert seen == [list(range(start, start + window)) for start in starts]


def test_dilation_groups_differ_in_length(kernel, device):
    assert seen_by_each(kernel, device, 7, kernel_size=3, dilation=2)[5:] == [[1, 3, 5], [2, 4, 6]]


def test_causal_with_a_stride(kernel, device):
    seen = seen_by_each(kernel, device, 7, kernel_size=3, stride=2, is_causal=True)
    assert seen == [[0], [0, 1], [1, 2], [1, 2, 3], [3, 4], [3, 4, 5], [4, 5, 6]]


def test_causality_is_per_axis(kernel, device):
    zeros = torch.zeros(1, 3, 3, 1, 16, device=device)
    out = kernel.na2d(zeros, zeros, torch.eye(9, 16, device=device).view_as(zeros), (2, 3), is_causal=True)
    assert out[0, 2, 1, 0].nonzero().flatten().tolist() == [3, 4, 6, 7]  # not 5, which raster order would show


def test_the_queries_that_see_a_key_are_not_its_window(kernel, device):
    q, k, v = random_inputs(device, (9,), heads=1)
    *_, grad_v = with_gradients(lambda *x: kernel.na1d(*x, 5), [q * 0, k, v], [torch.ones_like(v)])
    torch.testing.assert_close(grad_v[0, :, 0, 0].cpu(), torch.tensor([3, 4, 5, 6, 9, 6, 5, 4, 3]) / 5)


def test_additional_keys_share_the_softmax(kernel, device):
    q, k, v, extra_k, extra_v = random_inputs(device, (7,), extras=1)
    extras = {"additional_keys": extra_k, "additional_values": torch.ones_like(extra_v)}
    out, lse = kernel.na1d(q * 0, k, v * 0, 3, return_lse=True, **extras)
    torch.testing.assert_close(out, torch.full_like(out, 0.25))
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, 4))


def test_a_loss_of_the_lse_alone(kernel, device):
    inputs, mask = random_inputs(device, (20,)), reference.neighborhood_mask([20], 5)
    ours = with_gradients(lambda *x: kernel.na1d(*x, 5, return_lse=True)[1], inputs)
    dense = with_gradients(lambda q, k, v: reference.masked_attention(q, k, v, mask)[1] + 0 * v.sum(), inputs)
    torch.testing.assert_close(ours, dense)


def test_the_fifth_argument_is_the_stride(kernel):
    inputs = random_inputs("cpu", (9, 9))
    assert_same_bits(kernel.na2d(*inputs, 3, 2), kernel.na2d(*inputs, 3, stride=2))
    assert not torch.equal(kernel.na2d(*inputs, 3, 2), kernel.na2d(*inputs, 3, dilation=2))


def test_spellings_that_change_nothing(kernel):
    inputs = random_inputs("cpu", (9, 9))
    tuning = {
        "attention_kwargs": {"backend": "cutlass-fmha"},
        "q_tile_shape": (8, 16),
        "kv_tile_shape": (8, 16),
        "backward_q_tile_shape": (8, 8),
        "backward_kv_tile_shape": (8, 8),
        "backward_kv_splits": (2, 2),
        "backward_use_pt_reduction": True,
        "run_persistent_kernel": False,
        "kernel_schedule": "pp",
        "torch_compile": True,
    }
    results = [
        kernel.na2d(*inputs, [3, 3], None, None, None, 0),
        kernel.na2d(*inputs, torch.Size([3, 3]), (1, 1), [1, 1], (False, False), 0.25),
        kernel.na1d(*inputs, UserList([3, 3])),
        kernel.na3d(query=inputs[0], key=inputs[1], value=inputs[2], kernel_size=3),
        *(
            kernel.na2d(*inputs, 3, backend=f"{name}-fna", **tuning)
            for name in ("cutlass", "hopper", "blackwell", "flex")
        ),
    ]
    assert_same_bits(results, [kernel.functional.neighborhood_attention_generic(*inputs, 3)] * 8)


def test_switches_remember_their_settings(kernel, monkeypatch):
    monkeypatch.setattr(kernel.context, "_settings", kernel.context._Settings())
    assert kernel.is_kv_parallelism_in_fused_na_enabled() and not kernel.are_deterministic_algorithms_enabled()
    kernel.use_kv_parallelism_in_fused_na(False)
    kernel.use_deterministic_algorithms()
    assert kernel.are_deterministic_algorithms_enabled() and not kernel.is_kv_parallelism_in_fused_na_enabled()

    getters = kernel.is_memory_usage_default, kernel.is_memory_usage_strict, kernel.is_memory_usage_unrestricted
    for index, name in enumerate(["default", "strict", "unrestricted"]):
        kernel.set_memory_usage_preference(name)
        assert [get() for get in getters] == [other == index for other in range(3)]
        assert kernel.get_memory_usage_preference().name == name.capitalize()
    with pytest.raises(ValueError, match="pref"):
        kernel.set_memory_usage_preference("lavish")

    for switch, expected in [
        (kernel.allow_flex_compile, (True, False)),
        (kernel.allow_flex_compile_backprop, (True, True)),
        (kernel.disable_flex_compile_backprop, (True, False)),
        (lambda: kernel.allow_flex_compile(backprop=True), (True, True)),
        (kernel.disable_flex_compile, (False, False)),
    ]:
        switch()
        assert (kernel.is_flex_compile_allowed(), kernel.is_flex_compile_backprop_allowed()) == expected
