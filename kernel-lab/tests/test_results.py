"""What every version computes."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, OPS, inputs_for, run_and_check

INF, NAN = math.inf, math.nan
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_op = pytest.mark.parametrize("op", OPS)


@pytest.mark.kernels_ci
@every_dtype
def test_known_values(ops, dtype):
    x = torch.tensor([[1, 2, 3, 4], [7, -INF, 7, -INF]], dtype=dtype, device=ops.device)
    assert ops.vector_add(x, x).tolist() == [[2, 4, 6, 8], [14, -INF, 14, -INF]]
    assert ops.transpose(x).tolist() == [[1, 7], [2, -INF], [3, 7], [4, -INF]]
    assert ops.row_softmax(x)[1].tolist() == [0.5, 0, 0.5, 0]


@pytest.mark.kernels_ci
@every_op
@every_dtype
def test_empty_odd_and_tiled_shapes(ops, op, dtype):
    thin = [(1, 67), (67, 1), (1030, 3), (3, 1030), (515, 16), (16, 515)]
    for shape in [(0, 0), (0, 5), (5, 0), (1, 1), (3, 7), *thin, (64, 64), (65, 63), (129, 130), (256, 128)]:
        run_and_check(ops, op, *inputs_for(op, shape, ops.device, dtype))


@every_dtype
def test_vector_add_takes_any_number_of_dims(ops, dtype):
    for shape in [(), (0,), (1,), (1023,), (2048,), (2049,), (2, 0, 3), (2, 3, 4, 5)]:
        run_and_check(ops, "vector_add", *inputs_for("vector_add", shape, ops.device, dtype))


# Each gives a 37x80 view of a 300x300 matrix.
VIEWS = {
    "misaligned": lambda x: x.flatten()[1 : 1 + 37 * 80].view(37, 80),
    "aligned rows apart": lambda x: x.view(-1, 120)[:37, 8:88],
    "misaligned rows apart": lambda x: x.flatten().as_strided((37, 80), (83, 1), 3),
    "every other column": lambda x: x[:37, :160:2],
    "column-major": lambda x: x[:80, :37].t(),
    "one row repeated": lambda x: x[:1, :80].expand(37, 80),
    "one column repeated": lambda x: x[:37, :1].expand(37, 80),
    "overlapping rows": lambda x: x.flatten().unfold(0, 80, 1)[:37],
    "negated": lambda x: torch._neg_view(x[:37, :80].contiguous()),
}


@every_op
@every_dtype
@pytest.mark.parametrize("view", VIEWS)
def test_any_view(ops, op, dtype, view):
    x, *others = inputs_for(op, (300, 300), ops.device, dtype)
    tensors = [VIEWS[view](x), *(other[:37, :80].contiguous() for other in others)]
    run_and_check(ops, op, *tensors)
    if others:
        run_and_check(ops, op, *reversed(tensors))


@every_op
@settings(max_examples=25)
@given(data=st.data())
def test_random_slices_read_nothing_around_them(ops, op, data):
    rows, columns = data.draw(st.integers(1, 70)), data.draw(st.integers(1, 2 ** data.draw(st.integers(1, 13))))
    rows = min(rows, 2**15 // columns)
    gap, offset, dtype = data.draw(st.integers(0, 9)), data.draw(st.integers(0, 9)), data.draw(st.sampled_from(DTYPES))
    torch.manual_seed(data.draw(st.integers(0, 2**32)))
    tensors = []
    for values in inputs_for(op, (rows, columns), ops.device, dtype, data.draw(st.sampled_from([0.01, 1, 30]))):
        memory = values.new_full((rows * (columns + gap) + offset + 16,), NAN)
        tensors.append(memory.as_strided(values.shape, (columns + gap, 1), offset).copy_(values))
    run_and_check(ops, op, *tensors)


@every_dtype
def test_vector_add_rounds_to_even_and_keeps_special_values(ops, dtype):
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    pairs = [(1, limits.eps / 2), (1 + limits.eps, limits.eps / 2), (limits.max, limits.max), (INF, -INF), (NAN, 1)]
    if (ops.language, ops.device, dtype) != ("triton", "cpu", torch.bfloat16):  # The interpreter reads these as 0.
        pairs.append((least, least))
    x, y = torch.tensor(pairs, dtype=dtype, device=ops.device).t()
    assert run_and_check(ops, "vector_add", x, y)[:3].tolist() == [1, 1 + 2 * limits.eps, INF]


@every_dtype
def test_transpose_keeps_every_bit(ops, dtype):
    integer = torch.int32 if dtype.itemsize == 4 else torch.int16
    bits = torch.randint(torch.iinfo(integer).min, torch.iinfo(integer).max, (70, 200), dtype=integer).to(ops.device)
    assert torch.equal(ops.transpose(bits.view(dtype)).view(integer), bits.t())


# Both sides of every size at which some version changes its way.
WIDTHS = [2**power + extra for power in range(19) for extra in (-1, 0, 1) if 0 < 2**power + extra <= 2**18]


@every_dtype
def test_softmax_of_every_width(ops, dtype):
    for width in [*sorted(set(WIDTHS)), 1000, 29_000, 50_257, 58_000, 58_200, 151_936]:
        (x,) = inputs_for("row_softmax", (2 if ops.device == "cpu" else 9, width), ops.device, dtype)
        x[1:][torch.rand_like(x[1:]) < 0.3] = -INF
        run_and_check(ops, "row_softmax", x)


@every_dtype
@pytest.mark.parametrize("width", [5, 1024, 2051, 40_001])
def test_softmax_of_masked_and_extreme_rows(ops, dtype, width):
    limits = torch.finfo(dtype)
    (x,) = inputs_for("row_softmax", (12, width), ops.device, dtype)
    x[0, 1:] = x[1, :-1] = x[2] = -INF  # only the first, only the last, nothing
    x[3] = limits.min  # another way to mask
    x[4], x[4, width // 2] = limits.min, limits.max
    x[5] += 30_000
    x[6] -= 30_000
    x[7, -1], x[8, 0] = NAN, INF
    x[9], x[9, width // 2] = -INF, NAN
    x[10] = torch.linspace(-60, 60, width)  # a maximum that keeps rising
    out = run_and_check(ops, "row_softmax", x)
    assert out[0, 0] == out[1, -1] == out[4, width // 2] == 1
    assert out[[0, 1, 4]].count_nonzero() == 3
    assert out.isnan().all(1).nonzero().flatten().tolist() == [2, 7, 8, 9]
