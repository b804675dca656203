"""`counts=`: only the first rows of each expert are read, and the others are kept or padded."""

import math
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    COUNTED,
    DTYPES,
    LAYOUTS,
    assert_right,
    assert_same,
    bits,
    buffers_like,
    make_tensors,
    producer,
    reference,
    rows_that_count,
)
from test_layouts import VIEWS

GIVEN = [(), ("output",), ("scale",), ("output", "scale")]


def spoiled(tensors, counts):
    """The same rows where they count, and NaN elsewhere."""
    return [x.masked_fill(~rows_that_count(x, counts)[..., None], math.nan) for x in tensors]


def noisy_buffers(results, names):
    """Each byte is random, so that a row which moved or was rewritten shows."""
    buffers = {name: buffer for name, buffer in buffers_like(results).items() if name in names}
    for buffer in buffers.values():
        bits(buffer).copy_(torch.empty(buffer.shape, dtype=bits(buffer).dtype).random_())
    return buffers


def expected(dense, counts, buffers):
    """The results without counts where a row counts, and elsewhere what a buffer holds now, or padding."""
    codes, scales = dense
    ones = torch.ones(*codes.shape[:-1], codes.shape[-1] // 128, device=codes.device)
    padding = {
        "output": torch.zeros_like(codes),
        "scale": ones if scales.is_floating_point() else reference.pack_ue8m0(ones),
    }
    mask, others = rows_that_count(codes, counts)[..., None], (padding | buffers).values()
    return [
        torch.where(mask, bits(result), bits(other).reshape(result.shape)).view(result.dtype)
        for result, other in zip(dense, others, strict=True)
    ]


def run_and_compare(kernel, op, tensors, counts, names=(), **options):
    run = producer(kernel, op)
    dense = run(*tensors, **options)
    buffers = noisy_buffers(dense, names)
    wanted = expected(dense, counts, buffers)
    results = run(*spoiled(tensors, counts), counts=counts, **buffers, **options)
    assert_same(results, wanted)
    assert [result.stride() for result in results] == [result.stride() for result in dense]
    return results


@pytest.mark.kernels_ci
@pytest.mark.parametrize("op", COUNTED)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", GIVEN, ids="-".join)
def test_the_other_rows_are_kept_in_buffers_and_padded_elsewhere(kernel, device, op, layout, names):
    tensors, counts = make_tensors(op, (5, 7, 640), device), torch.tensor([3, 0, 7, 1, 6], device=device)
    results = run_and_compare(kernel, op, tensors, counts, names, scale_layout=layout)
    mask = rows_that_count(tensors[0], counts)
    assert_right(op, [x[mask] for x in tensors], [bits(x)[mask].view(x.dtype) for x in results], layout)


@pytest.mark.parametrize("op", COUNTED)
@settings(max_examples=60)
@given(data=st.data())
def test_any_routing_with_any_options(kernel, device, op, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    experts, rows, groups = pick(1, 2, 5, 31, 32, 33, 70), data.draw(st.integers(1, 9)), data.draw(st.integers(1, 9))
    tensors = make_tensors(op, (experts, rows, 128 * groups), device, pick(*DTYPES))
    counts = torch.randint(-1, rows + 2, (experts,)) * (torch.rand(experts) < pick(1, 0.5, 0.05))
    counts = counts.to(device, pick(torch.int32, torch.int64))
    options = {"scale_layout": pick(*LAYOUTS), "power_of_two": pick(False, True)}
    if op != "quantize":
        options |= {"limit": pick(None, 0.7), "round_intermediate": pick(False, True)}
    run_and_compare(kernel, op, tensors, counts, pick(*GIVEN), **options)


@pytest.mark.parametrize("names", [(), ("output", "scale")], ids="-".join)
@pytest.mark.parametrize(("experts", "rows"), [(3, 3000), (300, 40), (5000, 2)])
def test_more_rows_than_the_gpu_holds_at_once(kernel, device, experts, rows, names):
    tensors, counts = make_tensors("quantize", (experts, rows, 896), device), torch.randint(rows + 1, (experts,))
    counts[1] = rows
    run_and_compare(kernel, "quantize", tensors, counts.to(device), names, scale_layout="column")


@pytest.mark.parametrize(
    ("dtype", "counts"),
    [
        (torch.int32, [-1, 6, -(2**31), 2**31 - 1]),
        (torch.int64, [2 - 2**32, 2**32, -(2**63), 2**63 - 1]),  # The low words of the first two are 2 and 0.
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_counts_are_clamped_and_nothing_around_a_buffer_is_written(kernel, device, dtype, counts, layout):
    (x,) = make_tensors("quantize", (6, 5, 384), device)
    dense = kernel.quantize_fp8_block128_bf16(x, scale_layout=layout)
    buffers = noisy_buffers(dense, ("output", "scale"))
    wanted = expected(dense, torch.tensor([0, 0, 5, 0, 5, 0], device=device), buffers)
    inner = {name: buffer[1:5] for name, buffer in buffers.items()}
    counts = torch.tensor(counts, dtype=dtype, device=device)
    kernel.quantize_fp8_block128_bf16(x[1:5], counts=counts, scale_layout=layout, **inner)
    assert_same(buffers.values(), wanted)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("names", [(), ("output", "scale")], ids="-".join)
def test_counts_may_have_any_stride(kernel, device, dtype, names):
    table = torch.tensor([[9, 1, 9], [9, 4, 9], [9, 0, 9]], dtype=dtype, device=device)
    for counts in table[:, 1], table[0, 1].expand(3):
        run_and_compare(kernel, "silu_mul", make_tensors("silu_mul", (3, 5, 256), device), counts, names)


@pytest.mark.parametrize("op", COUNTED)
@pytest.mark.parametrize("view", VIEWS)
def test_views_keep_the_other_rows_too(kernel, device, op, view):
    """The later views go through copies."""

    def as_view(x):
        """The views are made for four dims. Their middle two become experts and rows."""
        return VIEWS[view](x[None].clone())[0]

    tensors, counts = make_tensors(op, (3, 5, 384), device), torch.tensor([2, 5, 0], device=device)
    dense = producer(kernel, op)(*tensors)
    for names in ("output",), ("output", "scale"):
        buffers = noisy_buffers(dense, names)
        wanted = expected(dense, counts, buffers)
        buffers["output"] = as_view(buffers["output"])
        results = producer(kernel, op)(*map(as_view, spoiled(tensors, counts)), counts=counts, **buffers)
        assert results[0] is buffers["output"]
        assert_same(results, wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_with_flat_rows(kernel, device, layout):
    (x,), counts = make_tensors("quantize", (3, 5, 640), device), torch.tensor([2, 5, 0], device=device)
    dense = kernel.quantize_fp8_block128_bf16(x, scale_layout=layout)
    buffers = noisy_buffers([result.flatten(0, 1) for result in dense], ("output", "scale"))
    wanted = [result.flatten(0, 1) for result in expected(dense, counts, buffers)]
    assert_same(kernel.quantize_fp8_block128_bf16(x, counts=counts, scale_layout=layout, **buffers), wanted)


@pytest.mark.parametrize(("layout", "ones"), [("column", [1.0] * 6), ("packed_ue8m0", [0x7F7F7F7F, 0x7F7F])])
@pytest.mark.parametrize(("experts", "rows", "padded"), [(1, 1, 4), (3, 1, 4), (3, 3, 12), (33, 1, 36)])
@pytest.mark.parametrize("count", [0, 99])
def test_the_padding_after_the_last_expert(kernel, device, layout, ones, experts, rows, padded, count):
    tensors, counts = make_tensors("quantize", (experts, rows, 768), device), torch.full((experts,), count)
    codes, scales = run_and_compare(kernel, "quantize", tensors, counts.to(device), scale_layout=layout)
    assert bits(codes).as_strided((padded, 768), (768, 1))[experts * rows :].count_nonzero() == 0
    assert scales.as_strided((padded, len(ones)), (1, padded))[experts * rows :].tolist() == [ones] * (
        padded - experts * rows
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("leading", [(0, 3), (2, 0)])
def test_no_experts_or_no_rows(kernel, device, layout, leading):
    (x,), counts = make_tensors("quantize", (*leading, 512), device), torch.ones(leading[0], device=device).int()
    results = kernel.quantize_fp8_block128_bf16(x, counts=counts, scale_layout=layout)
    assert_same(results, kernel.quantize_fp8_block128_bf16(x, scale_layout=layout))


@pytest.mark.parametrize("op", COUNTED)
def test_a_nan_in_a_row_that_counts_stays_visible(kernel, device, op):
    tensors = make_tensors(op, (2, 3, 256), device)
    tensors[0][1, 0, 130] = math.nan
    _, scales = run_and_compare(kernel, op, tensors, torch.tensor([2, 1], device=device))
    assert scales.isnan().nonzero().tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("counts", lambda c: c["counts"].float(), ValueError, "counts must be int32 or int64, got float32"),
        ("counts", lambda c: c["counts"].byte(), ValueError, "counts must be int32 or int64, got uint8"),
        ("counts", lambda c: c["counts"][:2], ValueError, "counts must have shape [3], got [2]"),
        ("counts", lambda c: c["counts"][:, None], ValueError, "counts must have shape [3], got [3, 1]"),
        ("counts", lambda c: c["counts"][0], ValueError, "counts must have shape [3], got []"),
        ("counts", lambda c: c["counts"].to("meta"), ValueError, "counts is on meta"),
        ("counts", lambda c: c["counts"].to_sparse(), ValueError, "counts must be a dense tensor"),
        ("counts", lambda c: [1, 2, 3], TypeError, "counts must be a tensor, got list"),
        ("counts", lambda c: 2, TypeError, "counts must be a tensor, got int"),
        ("counts", lambda c: c["output"].view(torch.int64)[:, 3, 0], ValueError, "output overlaps counts"),
        ("counts", lambda c: c["scale"].view(torch.int32)[:, 3, 1], ValueError, "scale overlaps counts"),
        ("input", lambda c: c["input"][:, 0], ValueError, "input must have shape [experts, rows, dim] with counts"),
        ("input", lambda c: c["input"][:, None], ValueError, "input must have shape [experts, rows, dim] with counts"),
        ("scale", lambda c: c["scale"].detach().requires_grad_() * 1, ValueError, "scale requires a gradient"),
    ],
)
def test_a_bad_argument(kernel, device, name, change, error, message):
    (x,) = make_tensors("quantize", (3, 4, 256), device)
    buffers = buffers_like(kernel.quantize_fp8_block128_bf16(x))
    call = {"input": x, "counts": torch.tensor([1, 2, 3], device=device), **buffers}
    before = [tensor.clone() for tensor in call.values()]
    with pytest.raises(error, match="^" + re.escape(message)):
        kernel.quantize_fp8_block128_bf16(**{**call, name: change(call)})
    assert_same(call.values(), before)


@pytest.mark.gpu
def test_counts_on_another_device(kernel, device):
    other = "cuda:0" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^counts is on {other}, but input is on {device}"):
        kernel.quantize_fp8_block128_bf16(
            *make_tensors("quantize", (2, 2, 128), device), counts=torch.arange(2).to(other)
        )


@pytest.mark.parametrize("op", COUNTED)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_with_buffers_the_dispatcher_is_skipped(kernel, device, monkeypatch, op, dtype):
    tensors, counts = make_tensors(op, (2, 3, 256), device), torch.tensor([1, 9, 2], dtype=dtype, device=device)[::2]
    dense = producer(kernel, op)(*tensors)
    buffers = noisy_buffers(dense, ("output", "scale"))
    wanted = expected(dense, counts, buffers)
    monkeypatch.delattr(torch._ops.OpOverload, "__call__")
    assert_same(producer(kernel, op)(*tensors, counts=counts, **buffers), wanted)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", GIVEN, ids="-".join)
def test_one_compiled_graph_serves_any_routing(kernel, device, layout, names):
    def everything(tensors, counts, buffers):
        return [producer(kernel, op)(*tensors[op], counts=counts, scale_layout=layout, **buffers[op]) for op in COUNTED]

    torch._dynamo.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    tensors = {op: make_tensors(op, (3, 3, 640), device) for op in COUNTED}
    dense = {op: producer(kernel, op)(*tensors[op], scale_layout=layout) for op in COUNTED}
    for routing, stance in ([1, 3, 0], "default"), ([2, 0, 3], "fail_on_recompile"):
        counts = torch.tensor(routing, device=device)
        buffers = {op: noisy_buffers(dense[op], names) for op in COUNTED}
        wanted = {op: expected(dense[op], counts, buffers[op]) for op in COUNTED}
        with torch.compiler.set_stance(stance):
            found = compiled(tensors, counts, buffers)
        for op, results in zip(COUNTED, found, strict=True):
            assert_same(results, wanted[op])
            assert_same((dict(zip(GIVEN[-1], results, strict=True)) | buffers[op]).values(), wanted[op])


@pytest.mark.gpu
@pytest.mark.parametrize("op", COUNTED)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", GIVEN, ids="-".join)
def test_graph_replay_with_other_counts(kernel, op, layout, names):
    tensors, counts = make_tensors(op, (4, 9, 1152), "cuda"), torch.zeros(4, dtype=torch.int32, device="cuda")
    dense = producer(kernel, op)(*tensors, scale_layout=layout)
    buffers, graph = noisy_buffers(dense, names), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = producer(kernel, op)(*tensors, counts=counts, scale_layout=layout, **buffers)
    for routing in [1, 0, 5, 2], [9, 9, 9, 9], [0, 0, 0, 0], [-3, 99, 0, 4]:
        counts.copy_(torch.tensor(routing))
        for name, noise in noisy_buffers(dense, names).items():
            bits(buffers[name]).copy_(bits(noise))
        wanted = expected(dense, counts, buffers)
        graph.replay()
        assert_same(results, wanted)


@pytest.mark.gpu
def test_a_launch_waits_for_the_kernel_that_writes_its_counts(kernel):
    """That kernel is a producer, which lets the next one start early. The last words of its sum are the counts."""
    (x,) = make_tensors("quantize", (64, 8, 256), "cuda")
    residual = torch.zeros(2000, 4096, dtype=torch.float16, device="cuda")
    addend, total = torch.zeros_like(residual), torch.empty_like(residual)
    routing = torch.randint(9, (64,), dtype=torch.int32, device="cuda")
    addend.view(torch.int32)[-1, -64:] = routing  # As fp16 these are subnormals, which adding 0 leaves as they are.
    counts, graph = total.view(torch.int32)[-1, -64:], torch.cuda.CUDAGraph()
    wanted = expected(kernel.quantize_fp8_block128_bf16(x), routing, {})
    with torch.cuda.graph(graph):
        total.zero_()
        kernel.residual_add_rms_norm_fp8_block128_bf16(residual, addend, None, residual_out=total)
        results = kernel.quantize_fp8_block128_bf16(x, counts=counts)
    for _ in range(20):
        graph.replay()
        assert_same(results, wanted)


@pytest.mark.gpu
def test_experts_beyond_2_to_the_31_elements(kernel):
    """The input repeats one expert, so only the codes are large: about 2 GB."""
    experts = 2**31 // (512 * 4096) + 3
    x = make_tensors("quantize", (1, 512, 4096), "cuda")[0].expand(experts, -1, -1)
    counts = torch.arange(experts, device="cuda") % 7
    results = kernel.quantize_fp8_block128_bf16(x, counts=counts)
    wanted = expected(kernel.quantize_fp8_block128_bf16(x[-3:]), counts[-3:], {})
    assert_same([result[-3:] for result in results], wanted)
