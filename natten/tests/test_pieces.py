"""Head dims that the portable kernels take in two pieces."""

import pytest
import torch
from common.loading import internal
from support import assert_like, bind, check, random_inputs, reference, with_gradients


@pytest.mark.parametrize(
    ("dim", "forward", "backward"),
    [
        (24, (32,), (32,)),
        (40, (32, 16), (32, 16)),
        (64, (64,), (64,)),
        (72, (64, 16), (64, 16)),
        (96, (64, 32), (64, 32)),
        (104, (128,), (128,)),
        (160, (128, 32), (128,)),
        (264, (128,), (128,)),
    ],
)
def test_which_head_dims_have_two_pieces(kernel, dim, forward, backward):
    types, tuning = internal(kernel, "_gpu.problem"), internal(kernel, "_gpu.portable.tuning")
    flags = dict.fromkeys(["tf32", "mappable", "packed", "negative_scale"], False)
    problem = types.Problem(axes=(), dims=(dim, dim), group=1, element_size=2, bf16=True, alignment=8, **flags)
    assert tuning.dim_pieces(problem, types.Role.FORWARD) == [forward] * 2
    assert tuning.dim_pieces(problem, types.Role.KEYS) == [backward] * 2
    assert len(tuning.dim_pieces(problem._replace(element_size=4), types.Role.FORWARD)[0]) == 1


@pytest.mark.parametrize(("dim", "v_dim", "dtype"), [(96, 40, torch.float16), (160, 72, torch.bfloat16)], ids=str)
def test_pieces_of_each_width(kernel, triton_device, dim, v_dim, dtype):
    check(kernel, random_inputs(triton_device, (70,), kv_heads=1, dim=dim, v_dim=v_dim, dtype=dtype), 9)


def test_pieces_with_every_option(kernel, triton_device):
    inputs = random_inputs(triton_device, (5, 6), batch=2, heads=1, dim=72, v_dim=88, extras=4, dtype=torch.bfloat16)
    inputs.append(torch.randn(1, 5, 5, device=triton_device))
    options = {
        "key_padding_mask": torch.rand(2, 5, 6, device=triton_device) < 0.3,
        "additional_padding_mask": torch.rand(2, 4, device=triton_device) < 0.5,
        "grid_sizes": torch.tensor([[5, 6], [2, 4]], device=triton_device),
    }
    dense = bind(reference.neighborhood_attention, 3, **options)
    assert_like(bind(kernel.na2d, 3, return_lse=True, **options), dense, inputs)


@pytest.mark.parametrize(("score", "value"), [(-30.0, 1e-30), (60.0, 1e20)])
def test_extreme_values_in_the_second_piece_alone(kernel, triton_device, score, value):
    """The plain softmax of bf16 would lose them, so the block must see them and start again."""
    q, k, v = (x.fill_(1) for x in random_inputs(triton_device, (9,), heads=1, dim=72, dtype=torch.bfloat16))
    v[..., 64:] = value
    torch.testing.assert_close(kernel.na1d(q * score, k, v, 3, scale=1 / 72), v, rtol=0.01, atol=0)


def test_the_next_head_is_not_part_of_the_second_piece(kernel, triton_device):
    inputs = random_inputs(triton_device, (9,), heads=2, dim=72, dtype=torch.bfloat16)
    for x in inputs:
        x[:, :, 1] = torch.nan
    assert all(x[:, :, 0].isfinite().all() for x in with_gradients(bind(kernel.na1d, 3, scale=1 / 72), inputs))
