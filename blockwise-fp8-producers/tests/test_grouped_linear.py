"""`fp8_grouped_linear`, against each expert's product in fp64."""

import re
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_support import E8M0, assert_rows_close, on, random_rows, random_weight
from support import LAYOUTS, assert_same, bits


def by_counts(kernel, device, counts, capacity, n, k, layout="row", scales_dtype=torch.float32, **options):
    """Whatever must not be read holds NaN: the idle rows, and the weights of experts without rows."""
    counts = torch.as_tensor(counts)
    codes, scales, x = random_rows(len(counts), capacity, k, layout=layout)
    weight, weight_scales, w = random_weight(len(counts), n, k, dtype=scales_dtype)
    idle = torch.arange(capacity) >= counts[:, None]
    bits(codes)[idle] = 0x7F
    bits(weight)[counts <= 0] = 0x7F
    operands = on(device, codes, scales, weight, weight_scales)
    result = kernel.fp8_grouped_linear(*operands, counts=counts.to(device), **options)
    assert_rows_close(result, (x @ w.mT).masked_fill(idle[..., None], 0))


def by_offsets(kernel, device, offsets, rows, n, k, layout="row", scales_dtype=torch.float32, **options):
    offsets = torch.as_tensor(offsets)
    codes, scales, x = random_rows(rows, k, layout=layout)
    weight, weight_scales, w = random_weight(len(offsets), n, k, dtype=scales_dtype)
    expert = (torch.arange(rows)[:, None] >= offsets).sum(1)
    bits(codes)[expert == len(offsets)] = 0x7F
    wanted = torch.zeros(rows, n, dtype=torch.float64)
    for number in range(len(offsets)):
        wanted[expert == number] = x[expert == number] @ w[number].T
    operands = on(device, codes, scales, weight, weight_scales)
    assert_rows_close(kernel.fp8_grouped_linear(*operands, offsets=offsets.to(device), **options), wanted)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", LAYOUTS)
def test_counts(kernel, path, layout):
    by_counts(kernel, path, torch.tensor([3, 0, 70, 64, 1]).int(), capacity=70, n=136, k=384, layout=layout)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets(kernel, path, layout):
    by_offsets(kernel, path, torch.tensor([0, 3, 3, 140, 141]).int(), rows=150, n=136, k=384, layout=layout)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("scales_dtype", [torch.bfloat16, E8M0])
def test_dtypes(kernel, path, out_dtype, scales_dtype):
    options = {"n": 200, "k": 256, "scales_dtype": scales_dtype, "out_dtype": out_dtype}
    by_counts(kernel, path, [2, 5], capacity=5, **options)
    by_offsets(kernel, path, [2, 7], rows=7, **options)


@settings(max_examples=8)
@given(
    counts=st.lists(st.integers(0, 3) | st.integers(0, 140), min_size=1, max_size=5),
    spare=st.integers(0, 20),
    n=st.sampled_from([24, 72, 131]),
    seed=st.integers(0, 999),
)
def test_random_routings(kernel, path, counts, spare, n, seed):
    torch.manual_seed(seed)
    by_counts(kernel, path, counts, capacity=max(counts) + spare, n=n, k=256)
    by_offsets(kernel, path, list(accumulate(counts)), rows=sum(counts) + spare, n=n, k=256)


def test_a_token_among_many_experts(kernel, path):
    chosen = torch.zeros(130, dtype=torch.int64).index_fill(0, torch.tensor([0, 17, 18, 64, 129]), 1)
    by_offsets(kernel, path, chosen.cumsum(0), rows=5, n=64, k=128)


def test_bounds_past_the_rows_are_cut_off(kernel, path):
    by_counts(kernel, path, [2**40, -1, 10, -(2**40), 2**32 + 1], capacity=9, n=72, k=128)
    by_counts(kernel, path, torch.tensor([2**31 - 1, -(2**31)]).int(), capacity=9, n=72, k=128)
    by_offsets(kernel, path, [4, 30, 2**32 + 1, 2**40], rows=20, n=72, k=128)


BAD_OFFSETS = [[5, 3, 20], [-1, 3, 20], [20, 0, 20], [2**40, 2**33, 2**41], [3, 9, -(2**40)]]


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_offsets_that_decrease_give_nan_on_a_gpu(kernel, triton_path, offsets):
    *operands, offsets = on(
        triton_path, *random_rows(20, 128)[:2], *random_weight(3, 72, 128)[:2], torch.tensor(offsets)
    )
    assert kernel.fp8_grouped_linear(*operands, offsets=offsets).isnan().all()


@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_offsets_that_decrease_raise_on_the_cpu(kernel, offsets):
    operands = *random_rows(20, 128)[:2], *random_weight(3, 72, 128)[:2]
    with pytest.raises(ValueError, match=r"^offsets must not be negative or decrease"):
        kernel.fp8_grouped_linear(*operands, offsets=torch.tensor(offsets))


def test_views(kernel, path):
    """Each expert's scales may be a column-major matrix of their own, as DeepGEMM has them."""
    codes, scales, x = on(path, *random_rows(3, 24, 256))
    weight, weight_scales, w = on(path, *random_weight(6, 200, 256))
    counts = torch.tensor([[20, 9], [20, 9], [20, 9]], device=path)[:, 0]
    rows = codes[:, :20], scales.mT.contiguous().mT[:, :20]
    result = kernel.fp8_grouped_linear(*rows, weight[::2, :128], weight_scales[::2, :1], counts=counts)
    assert_rows_close(result, x[:, :20] @ w[::2, :128].mT)
    flat_scales = scales.flatten(0, 1)
    result = kernel.fp8_grouped_linear(codes, flat_scales, weight[:3], weight_scales[:3], counts=counts + 4)
    assert_rows_close(result, x @ w[:3].mT)


def test_a_row_does_not_depend_on_the_routing(kernel, triton_path):
    codes, scales, *weight = on(triton_path, *random_rows(150, 512)[:2], *random_weight(2, 72, 512)[:2])

    def multiply(rows, offsets):
        offsets = torch.tensor(offsets, device=triton_path)
        return kernel.fp8_grouped_linear(codes[rows], scales[rows], *weight, offsets=offsets, out_dtype=torch.float32)

    assert_same([multiply(slice(97, 102), [3, 5])], [multiply(slice(None), [100, 150])[97:102]])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("codes", {"codes": lambda x: x[0]}, "must be [2, T, K] with counts"),
        (
            "codes",
            {"counts": lambda x: None, "offsets": lambda x: torch.ones(2).int()},
            "must be [rows, K] with offsets",
        ),
        ("scales", {"scales": lambda x: x[:1]}, "must have shape [2, 3, 1]"),
        ("weight_codes", {"weight_codes": lambda x: x[0]}, "must be [E, N, K]"),
        ("weight_scales", {"weight_scales": lambda x: x[0]}, "must have shape [2, 1, 1]"),
        ("counts", {"counts": lambda x: x.float()}, "must be torch.int32 or torch.int64"),
        ("counts", {"counts": lambda x: x[:1]}, "must have shape [2]"),
        ("counts", {"counts": lambda x: x.tolist()}, "must be a tensor"),
        ("counts", {"counts": lambda x: x.to("meta")}, "is on meta"),
        ("exactly one of counts and offsets", {"counts": lambda x: None}, "must be given"),
        ("exactly one of counts and offsets", {"offsets": lambda x: torch.ones(2).int()}, "must be given"),
    ],
)
def test_a_bad_argument(kernel, name, change, message):
    values = *random_rows(2, 3, 128)[:2], *random_weight(2, 64, 128)[:2], torch.tensor([1, 2]), None
    call = dict(zip(("codes", "scales", "weight_codes", "weight_scales", "counts", "offsets"), values, strict=True))
    kernel.fp8_grouped_linear(**call)
    with pytest.raises((TypeError, ValueError), match="^" + re.escape(f"{name} {message}")):
        kernel.fp8_grouped_linear(**call | {key: function(call[key]) for key, function in change.items()})


def test_too_many_experts_are_refused(kernel):
    weight = (each.expand(4097, -1, -1) for each in random_weight(1, 8, 128)[:2])
    with pytest.raises(ValueError, match=r"^weight_codes must have at most 4096 experts"):
        kernel.fp8_grouped_linear(*random_rows(1, 128)[:2], *weight, offsets=torch.ones(4097).int())
