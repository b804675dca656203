"""Shapes, strides and buffers."""

import pytest
import torch
from support import LAYOUTS, NORMS, OPS, assert_right, assert_same, bits, buffers_like, make_tensors, producer


def inside(x, grow, start):
    """The same values, as a slice of a tensor that is `grow` larger along each axis."""
    outer = x.new_zeros([size + more for size, more in zip(x.shape, grow[-x.dim() :], strict=True)])
    view = outer[tuple(slice(at, at + size) for at, size in zip(start[-x.dim() :], x.shape, strict=True))]
    return view.copy_(x)


def reordered(x, order):
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)]) if x.dim() == 4 else x


# For [2, 3, 5, width] and [width]. The first four are read and written where they lie.
VIEWS = {
    "row-strided": lambda x: inside(x, (0, 0, 0, 256), (0, 0, 0, 128)),
    "packed QKV": lambda x: inside(x, (0, 0, 10, 0), (0, 0, 5, 0)),
    "later tokens": lambda x: inside(x, (0, 2, 0, 0), (0, 1, 0, 0)),
    "batch second": lambda x: reordered(x, (1, 2, 0, 3)),
    "three strides": lambda x: inside(x, (0, 1, 1, 0), (0, 0, 0, 0)),
    "shifted by one": lambda x: inside(x, (0, 0, 0, 16), (0, 0, 0, 1)),
    "odd row stride": lambda x: inside(x, (0, 0, 0, 3), (0, 0, 0, 0)),
    "transposed": lambda x: reordered(x, (0, 1, 3, 2)),
    "every other": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("view", VIEWS)
def test_views_equal_contiguous_tensors(kernel, device, op, view):
    tensors = make_tensors(op, (2, 3, 5, 384), device)
    wanted = producer(kernel, op)(*tensors)
    views = [VIEWS[view](tensor) for tensor in tensors]
    assert_same(producer(kernel, op)(*views), wanted)
    assert_same(producer(kernel, op)(views[0], *tensors[1:]), wanted)
    buffers = {name: VIEWS[view](buffer) for name, buffer in buffers_like(wanted).items() if name != "scale"}
    assert_same(producer(kernel, op)(*tensors, **buffers), wanted)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_broadcast_inputs(kernel, device, op, axis):
    tensors = make_tensors(op, (3, 4, 256), device)
    tensors[0] = tensors[0].narrow(axis, 0, 1).expand_as(tensors[0])
    assert_same(producer(kernel, op)(*tensors), producer(kernel, op)(*(x.contiguous() for x in tensors)))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("leading", [(0,), (2, 0), (0, 3)])
def test_no_rows(kernel, device, op, layout, leading):
    tensors = make_tensors(op, (*leading, 640), device)
    *_, codes, scales = results = producer(kernel, op)(*tensors, scale_layout=layout)
    assert (codes.shape, scales.shape) == ((*leading, 640), (*leading, 2 if layout == "packed_ue8m0" else 5))
    assert_same(producer(kernel, op)(*tensors, scale_layout=layout, **buffers_like(results)), results)


@pytest.mark.parametrize("op", ["quantize", "layer_norm", "residual_add_rms_norm"])
@pytest.mark.parametrize(("layout", "columns"), [("column", 6), ("packed_ue8m0", 2)])
@pytest.mark.parametrize(("rows", "padded"), [(1, 4), (3, 4), (4, 4), (5, 8)])
def test_column_major_scales_are_padded_with_valid_rows(kernel, device, op, layout, columns, rows, padded):
    *_, codes, scales = producer(kernel, op)(*make_tensors(op, (rows, 768), device), scale_layout=layout)
    assert (scales.shape, scales.stride()) == ((rows, columns), (1, padded))
    codes, scales = (result.as_strided((padded, result.shape[1]), result.stride())[rows:] for result in (codes, scales))
    ones = [1.0] * 6 if layout == "column" else [0x7F7F7F7F, 0x7F7F]
    assert bits(codes).count_nonzero() == 0
    assert scales.tolist() == [ones] * (padded - rows)


def test_new_scales_beside_a_given_output_are_padded_too(kernel, device):
    (x,) = make_tensors("quantize", (5, 256), device)
    output = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    _, scales = kernel.quantize_fp8_block128_bf16(x, output=output, scale_layout="column")
    assert scales.as_strided((8, 2), (1, 8))[5:].tolist() == [[1, 1]] * 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_leading_dims_flatten_to_the_same_layout(kernel, device, layout):
    (x,) = make_tensors("quantize", (3, 5, 640), device)
    results = [result.view(15, -1) for result in kernel.quantize_fp8_block128_bf16(x, scale_layout=layout)]
    flat = kernel.quantize_fp8_block128_bf16(x.view(15, -1), scale_layout=layout)
    assert_same(results, flat)
    assert results[1].stride() == flat[1].stride()
    assert_same(kernel.quantize_fp8_block128_bf16(x, scale_layout=layout, **buffers_like(flat)), flat)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_of_the_buffers(kernel, device, op, layout):
    tensors = make_tensors(op, (5, 640), device)
    wanted = producer(kernel, op)(*tensors, scale_layout=layout)
    names = list(buffers_like(wanted))
    for chosen in (names, *([name] for name in names)):
        buffers = {name: buffer for name, buffer in buffers_like(wanted).items() if name in chosen}
        results = producer(kernel, op)(*tensors, scale_layout=layout, **buffers)
        assert_same(results, wanted)
        assert [result.stride() for result in results] == [result.stride() for result in wanted]
        assert all(results[names.index(name)] is buffers[name] for name in chosen)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [1, 5])
def test_nothing_around_a_buffer_is_written(kernel, device, layout, rows):
    tensors = make_tensors("residual_add_rms_norm", (16, 640), device)
    run = producer(kernel, "residual_add_rms_norm")
    whole = run(*tensors, scale_layout=layout)
    buffers, wanted, part = buffers_like(whole), list(buffers_like(whole).values()), slice(4, 4 + rows)
    run(tensors[0][part], tensors[1][part], tensors[2], scale_layout=layout, **{n: b[part] for n, b in buffers.items()})
    for poisoned, result in zip(wanted, whole, strict=True):
        bits(poisoned)[part] = bits(result)[part]
    assert_same(buffers.values(), wanted)


@pytest.mark.parametrize("view", ["row-strided", "later tokens", "transposed"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_residual_in_place(kernel, device, view, layout):
    residual, x, weight = make_tensors("residual_add_rms_norm", (2, 3, 5, 1152), device)
    run = producer(kernel, "residual_add_rms_norm")
    wanted, stream = run(residual, x, weight, scale_layout=layout), VIEWS[view](residual)
    results = run(stream, x, weight, residual_out=stream, scale_layout=layout)
    assert results[0] is stream
    assert_same(results, wanted)


@pytest.mark.parametrize("axis", [1, 2])
def test_slices_of_one_tensor_do_not_overlap(kernel, device, axis):
    residual, x = torch.randn(3, 4, 512).bfloat16().to(device).chunk(2, axis)
    wanted = kernel.residual_add_rms_norm_fp8_block128_bf16(residual, x, None)
    assert_same(kernel.residual_add_rms_norm_fp8_block128_bf16(residual, x, None, residual_out=residual), wanted)


@pytest.mark.parametrize("op", OPS)
def test_many_rows(kernel, device, op):
    tensors = make_tensors(op, (70_000, 128), device)
    halves = [producer(kernel, op)(*(x.chunk(2)[i] if x.dim() == 2 else x for x in tensors)) for i in (0, 1)]
    whole = map(bits, producer(kernel, op)(*tensors))
    assert_same(whole, [torch.cat([bits(a), bits(b)]) for a, b in zip(*halves, strict=True)])


@pytest.mark.gpu
@pytest.mark.parametrize("op", NORMS)
@pytest.mark.parametrize(("rows", "width"), [(20_000, 1152), (2500, 7168), (1100, 17408), (900, 20480)])
@pytest.mark.parametrize(
    ("dtype", "vector_dtype"), [(torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, torch.float32)]
)
def test_a_row_does_not_depend_on_its_batch(kernel, op, rows, width, dtype, vector_dtype):
    """These batches take every plan there is."""
    tensors = make_tensors(op, (rows, width), "cuda", dtype, vector_dtype)
    tensors[0][::3] += 5
    whole = producer(kernel, op)(*tensors)
    for count in (rows // 8, 7):
        last = [x[-count:] if x.dim() == 2 else x for x in tensors]
        assert_same(producer(kernel, op)(*last), [result[-count:] for result in whole])
    assert_right(op, last, [result[-count:] for result in whole])


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(kernel):
    """One test, so that only one worker holds this much: about 13 GB."""
    rows = 2**31 // 7168 + 1001
    x = torch.randn(rows, 7168, device="cuda", dtype=torch.bfloat16)
    weight = x[0].clone()
    calls = {
        "quantize": (x,),
        "gelu_tanh_bias": (x, weight),
        "silu_mul_merged": (x,),
        "layer_norm": (x, weight, weight),
        "residual_add_rms_norm": (x, x, weight),
        "rms_norm": (x.view(rows, 56, 128)[:, 3:5], None),
    }
    for (op, tensors), layout in zip(calls.items(), 2 * LAYOUTS, strict=True):
        last = [t[-9:].clone() if t is not None and t.dim() > 1 else t for t in tensors]
        results = [result[-9:].clone() for result in producer(kernel, op)(*tensors, scale_layout=layout)]
        assert_same(results, producer(kernel, op)(*last, scale_layout=layout))
