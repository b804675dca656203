"""The linear layers at real sizes, and in what only a GPU has: graphs, streams and neighbours."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.loading import forget_calls, internal, kernels_of
from linear_support import FP8, assert_rows_close, force_path
from support import assert_same, bits

pytestmark = pytest.mark.gpu


def rows_of(kernel, *shape, layout="column"):
    x = torch.randn(shape, device="cuda") * torch.rand(*shape[:-1], 1, device="cuda")
    return kernel.quantize_fp8_block128_bf16(x.bfloat16(), scale_layout=layout)


def weight_of(*shape):
    *experts, n, k = shape
    codes = torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(64).to(FP8)
    return codes, 2 ** torch.randn(*experts, -(-n // 128), k // 128, device="cuda") / (64 * k**0.5)


def exact(codes, scales, weight_codes, weight_scales):
    x = codes.double() * scales.double().repeat_interleave(128, -1)
    row_scales = weight_scales.double().repeat_interleave(128, -2)[..., : weight_codes.shape[-2], :]
    return x @ (weight_codes.double().unflatten(-1, (-1, 128)) * row_scales[..., None]).flatten(-2).mT


@pytest.mark.parametrize(("n", "k"), [(576, 7168), (4096, 14336), (7168, 2048), (36872, 1024)])
def test_real_sizes_under_the_real_rules(kernel, n, k):
    weight = weight_of(n, k)
    for rows in (1, 51, 130, 700, 2048):
        operands = *rows_of(kernel, rows, k), *weight
        assert_rows_close(kernel.fp8_linear(*operands), exact(*operands))


def test_a_block_takes_many_items(kernel, gpu_path):
    operands = *rows_of(kernel, 4100, 896, layout="row"), *weight_of(5000, 896)
    assert_rows_close(kernel.fp8_linear(*operands), exact(*operands))


def force_shape(kernel, monkeypatch, *fields):
    plan = internal(kernel, "_gpu.hopper.plan")
    monkeypatch.setattr(plan, "shape_of", lambda problem, gpu: plan.Shape(*fields))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("tile_rows", "parts"), [(8, 1), (32, 1), (64, 1), (128, 1), (128, 2)])
@pytest.mark.parametrize("gpu_path", ["hopper"], indirect=True)
def test_every_tile_on_hopper(kernel, gpu_path, monkeypatch, tile_rows, parts, out_dtype):
    """With more than 32 groups or experts, a warp loads their scales or bounds in several turns."""
    force_shape(kernel, monkeypatch, tile_rows, parts)
    operands = *rows_of(kernel, 2500, 35 * 128), *weight_of(3400, 35 * 128)
    bias = torch.randn(3400, device="cuda")
    assert not kernels_of(lambda: kernel.fp8_linear(*operands, out_dtype=out_dtype)), "a Triton kernel ran instead"
    assert_rows_close(kernel.fp8_linear(*operands, bias, out_dtype=out_dtype), exact(*operands) + bias)

    counts = torch.tensor([400, 0, 1, 63, 64, 65, 128, 200, 399, 17] + [0] * 70 + [3, 0] * 40, device="cuda")
    x = torch.randn(len(counts), 400, 384, device="cuda", dtype=torch.bfloat16)
    weight = weight_of(len(counts), 648, 384)
    rows = kernel.quantize_fp8_block128_bf16(x)
    is_live = torch.arange(400, device="cuda") < counts[:, None]
    wanted = exact(*rows, *weight) * is_live[..., None]
    assert_rows_close(kernel.fp8_grouped_linear(*rows, *weight, counts=counts, out_dtype=out_dtype), wanted)
    rows = kernel.quantize_fp8_block128_bf16(x[is_live])
    result = kernel.fp8_grouped_linear(*rows, *weight, offsets=counts.cumsum(0), out_dtype=out_dtype)
    assert_rows_close(result, wanted[is_live])


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("splits", [2, 4, 8])
@pytest.mark.parametrize(("tile_rows", "rows"), [(8, 1), (16, 11), (64, 41), (64, 130), (128, 70), (128, 300)])
@pytest.mark.parametrize("gpu_path", ["hopper"], indirect=True)
def test_every_merge_on_hopper(kernel, gpu_path, monkeypatch, tile_rows, rows, splits, out_dtype):
    force_shape(kernel, monkeypatch, tile_rows, 1, splits)
    operands = *rows_of(kernel, rows, 75 * 128), *weight_of(1096, 75 * 128)
    bias = torch.randn(1096, device="cuda")
    assert_rows_close(kernel.fp8_linear(*operands, bias, out_dtype=out_dtype), exact(*operands) + bias)


@pytest.mark.parametrize("rows", [70, 2500, 2700])
@pytest.mark.parametrize("gpu_path", ["hopper"], indirect=True)
def test_pairs_on_hopper(kernel, gpu_path, monkeypatch, rows):
    """The last pair's second block has some rows, or none."""
    force_shape(kernel, monkeypatch, 128, 2, 1, True)
    operands = *rows_of(kernel, rows, 1152), *weight_of(5000, 1152)
    assert_rows_close(kernel.fp8_linear(*operands), exact(*operands))


def test_the_most_experts_and_many_tiles_for_each(kernel, gpu_path):
    for counts in (torch.randint(3, (4096,)), torch.randint(900, (70,))):
        counts = counts.cuda()
        weight = weight_of(len(counts), 392, 128)
        codes, scales = rows_of(kernel, int(counts.sum()), 128)
        result = kernel.fp8_grouped_linear(codes, scales, *weight, offsets=counts.cumsum(0))
        picked = torch.arange(0, len(codes), 29, device="cuda")
        experts = torch.arange(len(counts), device="cuda").repeat_interleave(counts)[picked]
        rows = codes.float()[picked, None], scales[picked, None]
        assert_rows_close(result[picked], exact(*rows, weight[0].float()[experts], weight[1][experts])[:, 0])


def test_rows_that_overlap_and_experts_that_interleave(kernel, gpu_path):
    codes, scales = rows_of(kernel, 4, 8, 256)
    codes = codes.as_strided((4, 8, 256), (128, 16, 1))
    weight, weight_scales = weight_of(4, 200, 256)
    weight = weight.transpose(0, 1).contiguous().transpose(0, 1)
    result = kernel.fp8_grouped_linear(codes, scales, weight, weight_scales, counts=torch.full((4,), 8).cuda())
    assert_rows_close(result, exact(codes, scales, weight, weight_scales))


@pytest.mark.parametrize("rows", [3, 200, 700])
def test_a_first_call_in_a_capture_on_a_new_thread(kernel, monkeypatch, rows):
    forget_calls(kernel, monkeypatch.setattr)
    operands = *rows_of(kernel, rows, 4096), *weight_of(4096, 4096)
    graph = torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            return kernel.fp8_linear(*operands)

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(capture).result()
    graph.replay()
    assert_rows_close(result, exact(*operands))


@pytest.mark.parametrize("gpu_path", ["hopper"], indirect=True)
def test_without_splits_hopper_gives_the_portable_kernels_bits(kernel, gpu_path, monkeypatch):
    operands = *rows_of(kernel, 2000, 640), *weight_of(2120, 640)
    hoppers = kernel.fp8_linear(*operands)
    force_path(kernel, monkeypatch.setattr, "portable")
    assert_same([hoppers], [kernel.fp8_linear(*operands)])


@pytest.mark.parametrize("gpu_path", ["portable"], indirect=True)
def test_torchs_matmul_gets_only_what_it_reads_rightly(kernel, gpu_path, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper")
    monkeypatch.setattr(internal(kernel, "_gpu.cublas"), "is_faster", lambda problem: True)
    cases = {(8, 256, 1024): True, (8, 128, 512): True, (8, 256, 640): False, (6, 256, 512): False}
    for (rows, n, k), is_torchs in cases.items():
        operands = *rows_of(kernel, 2, rows // 2, k), *weight_of(n, k)
        assert_rows_close(kernel.fp8_linear(*operands), exact(*operands))
        assert (not kernels_of(lambda operands=operands: kernel.fp8_linear(*operands))) == is_torchs


def test_offsets_of_more_than_32_bits(kernel, gpu_path):
    """The last expert's weight, and the last rows of the result, lie past 2^31 elements."""
    weight = torch.empty(3, 2**16, 2**14, dtype=FP8, device="cuda")[:, :, -256:]
    weight[2], scales = weight_of(2**16, 256)
    rows = 2**15 + 64
    codes, row_scales = rows_of(kernel, rows, 256)
    offsets = torch.tensor([0, 0, rows], device="cuda")
    result = kernel.fp8_grouped_linear(codes, row_scales, weight, scales.expand(3, -1, -1), offsets=offsets)
    assert_rows_close(result[-3:], exact(codes[-3:], row_scales[-3:], weight[2], scales))


@pytest.mark.parametrize("name", ["counts", "offsets"])
def test_one_graph_serves_any_routing(kernel, gpu_path, name):
    x = torch.randn(6, 150, 512, device="cuda", dtype=torch.bfloat16)
    x = x if name == "counts" else x.flatten(0, 1)
    weight = weight_of(6, 576, 512)
    counts = torch.zeros(6, dtype=torch.int32, device="cuda")

    def layer():
        bounds = counts if name == "counts" else counts.cumsum(0)
        return kernel.fp8_grouped_linear(*kernel.quantize_fp8_block128_bf16(x), *weight, **{name: bounds})

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer()
    for routing in ([150] * 6, [0] * 6, [0, 0, 0, 0, 0, 1], [1, 149, 0, 64, 65, 129]):
        counts.copy_(torch.tensor(routing))
        graph.replay()
        assert_same([result], [layer()])
        assert result.any(-1).sum() == sum(routing)


def test_split_products_on_several_streams_and_in_graphs(kernel, gpu_path):
    """Launches that overlap must not share their partial sums or their counters."""
    weight = weight_of(576, 7168)
    inputs = [rows_of(kernel, 16, 7168) for _ in range(4)]
    wanted = [kernel.fp8_linear(*rows, *weight) for rows in inputs]
    graphs = [torch.cuda.CUDAGraph() for _ in inputs]
    captured = []
    for graph, rows in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            captured.append(kernel.fp8_linear(*rows, *weight))

    def repeat(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = []
            for _ in range(200):
                graphs[number].replay()
                results += [kernel.fp8_linear(*inputs[number], *weight), captured[number].clone()]
            return bool((torch.stack(results) == wanted[number]).all())

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(repeat, range(4)))


@pytest.mark.parametrize("rows", [1, 64, 1000])
@pytest.mark.parametrize("gpu_path", ["hopper", "portable"], indirect=True)
def test_each_launch_waits_for_the_one_before(kernel, gpu_path, rows):
    """Launches start early. Here a producer writes each product's rows, and also its weight."""
    start = torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16)
    sources = torch.randn(2, 2048, 2048, device="cuda", dtype=torch.bfloat16)
    weight, ignored = kernel.quantize_fp8_block128_bf16(sources[0])
    scales = torch.full((16, 16), 1e-4, device="cuda")

    def chain(pause):
        x = start
        for step in range(12):
            quantised = kernel.rms_norm_fp8_block128_bf16(x, None)
            kernel.quantize_fp8_block128_bf16(sources[step % 2], output=weight, scale=ignored)
            pause()
            x = kernel.fp8_linear(*quantised, weight, scales)
            pause()
        return x

    wanted = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    assert wanted.isfinite().all() and wanted.any()
    for _ in range(20):
        graph.replay()
        assert_same([result, chain(lambda: None)], [wanted, wanted])


@pytest.mark.parametrize("gpu_path", ["hopper", "portable"], indirect=True)
def test_beside_a_busy_process(kernel, gpu_path):
    """Another process's turn on the GPU saves and restores a running kernel's state."""
    weight = weight_of(4096, 4096)
    experts = weight_of(8, 2048, 4096)
    few, many = (rows_of(kernel, rows, 4096, layout="row") for rows in (16, 4096))
    offsets = torch.arange(1, 9, device="cuda") * 500

    def run():
        results = [kernel.fp8_linear(*rows, *weight) for rows in (few, many)]
        results.append(kernel.fp8_grouped_linear(*many, *experts, offsets=offsets))
        return [bits(result) for result in results]

    assert disturbed_runs(run, torch.equal, repeats=30) == 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(kernel):
    operands = *rows_of(kernel, 5, 1024), *weight_of(576, 1024)
    result = kernel.fp8_linear(*(x.to("cuda:1") for x in operands))
    assert result.device.index == 1 and torch.cuda.current_device() == 0
    assert_rows_close(result, exact(*operands))
