"""`write_latent_cache`, byte for byte against the formats' definitions."""

import math

import pytest
import torch
from common.loading import internal
from latent_cases import FP8, FP8_DIMS, integers, judge, listed_counts, make_cache
from support import assert_same_bits
from top_keys_cases import pack_pages


def expected_bytes(before, rows, slots):
    """Return the bytes of each page after writing the rows one by one."""
    pages, page_size, _, width = before.shape
    data = before.view(torch.uint8).flatten(1).cpu().clone()
    group = 128 if width == 656 else 64
    for row, slot in zip(rows.cpu(), slots.tolist(), strict=True):
        if not 0 <= slot < pages * page_size:
            continue
        groups = row[:-64].double().view(-1, group)
        exponents = [math.ceil(math.log2(max(largest / 448, 1e-4))) for largest in groups.abs().amax(1).tolist()]
        scales = torch.tensor([2.0**exponent for exponent in exponents])
        codes = (groups / scales[:, None]).float().to(FP8).flatten().view(torch.uint8)
        rope = row[-64:].bfloat16().contiguous().view(torch.uint8)
        page, at = data[slot // page_size], slot % page_size
        if width == 656:
            page[at * 656 :][:656] = torch.cat([codes, scales.view(torch.uint8), rope])
        else:
            page[at * 576 :][:576] = torch.cat([codes, rope])
            page[page_size * 576 + at * 8 :][:8] = torch.tensor([exponent + 127 for exponent in exponents] + [0])
    return data


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("width", "dtype", "bytes_as"),
    [
        (656, torch.bfloat16, FP8),
        (584, torch.bfloat16, torch.uint8),
        (656, torch.float32, torch.int8),
        (584, torch.float16, FP8),
    ],
)
def test_the_bytes_of_each_format(kernel, portable_device, width, dtype, bytes_as):
    cache = make_cache(portable_device, 4, 3, width)[0].view(bytes_as)
    rows = torch.randn(12, FP8_DIMS[width]) * torch.logspace(-6, 3, 12)[:, None]
    rows[0] = 0
    for row, largest in enumerate([448, 450, -300, 448 * 2**-13], start=1):
        rows[row] = rows[row] * largest / 1000
        rows[row, ::64] = largest
    rows[1, 1:5] = torch.tensor([17, 19, 2**-9, -(2**-10)])
    rows = rows.to(portable_device, dtype)
    slots = torch.tensor([5, 0, 11, 3, 7, -1, 12, 2**40, 1, -(2**33), 9, 10], device=portable_device)
    expected = expected_bytes(cache, rows, slots)
    assert kernel.write_latent_cache(cache, rows, slots) is None
    assert_same_bits(cache.view(torch.uint8).flatten(1).cpu(), expected)


@pytest.mark.parametrize("width", FP8_DIMS)
def test_what_is_not_finite_spoils_only_the_queries_that_see_it(kernel, portable_device, width):
    cache = torch.zeros(2, 64, 1, width, dtype=torch.uint8, device=portable_device)
    rows = torch.randn(4, FP8_DIMS[width], device=portable_device).to(FP8).bfloat16()  # These are stored exactly.
    spoilt = rows.clone()
    spoilt[0, 3], spoilt[1, 400] = torch.nan, -torch.inf
    kernel.write_latent_cache(cache, spoilt, torch.arange(4, device=portable_device))
    q = torch.randn(1, 3, 16, FP8_DIMS[width], device=portable_device, dtype=torch.bfloat16)
    indices = integers([[[0, 2], [3, 1], [2, 3]]], portable_device)
    out, _ = kernel.flash_mla_with_kvcache(q, cache, None, None, 512, None, is_fp8_kvcache=True, indices=indices)
    assert out[0, :2].isnan().all()
    judge(out[0, 2:], q[0, 2:], rows, listed_counts(indices, 4)[2:])


@pytest.mark.parametrize("width", FP8_DIMS)
def test_the_last_row_for_a_slot_wins(kernel, portable_device, monkeypatch, width):
    """On a GPU, a launch compares its slots in several steps. Everywhere, the rows take several launches."""
    on_gpu = torch.device(portable_device).type == "cuda"
    count = 3000 if on_gpu else 20
    pytest.importorskip("triton")
    monkeypatch.setattr(internal(kernel, "_gpu.latent.write"), "ROWS_PER_LAUNCH", count * 2 // 5)
    cache = make_cache(portable_device, count // 10, 3, width)[0]
    rows = (torch.randn(count, FP8_DIMS[width]) * torch.logspace(-3, 3, count)[:, None]).to(portable_device)
    slots = torch.randint(-1, count * 3 // 10, (count,), dtype=torch.int32).to(portable_device)
    expected = expected_bytes(cache, rows, slots)
    kernel.write_latent_cache(cache, rows, slots)
    assert_same_bits(cache.view(torch.uint8).flatten(1).cpu(), expected)


def spaced_pages(width, stride, device="cpu"):
    pool = torch.zeros(2, stride, dtype=torch.uint8, device=device)
    return pool[:, : 8 * width].view(2, 8, 1, width)


@pytest.mark.parametrize("stride", [8 * 584, 9 * 576, 100 * 576])
@pytest.mark.parametrize("part", [slice(4), slice(7), slice(1, None), slice(1)])
def test_a_slice_of_pages_that_end_in_scales_is_refused(kernel, stride, part):
    cache = spaced_pages(584, stride)
    with pytest.raises(ValueError, match=r"^cache must have whole pages"):
        kernel.write_latent_cache(cache[:, part], torch.ones(1, 512), torch.tensor([0]))
    assert not cache.any()
    q = torch.ones(1, 1, 2, 512, dtype=torch.bfloat16)
    indices = integers([[[0]]], "cpu")
    options = {"is_fp8_kvcache": True, "indices": indices}
    with pytest.raises(ValueError, match=r"^k_cache must have whole pages"):
        kernel.flash_mla_with_kvcache(q, cache[:1, part], None, None, 512, None, **options)
    options |= {"extra_k_cache": cache[:, part], "extra_indices_in_kvcache": indices}
    with pytest.raises(ValueError, match=r"^extra_k_cache must have whole pages"):
        kernel.flash_mla_with_kvcache(q, cache.contiguous(), None, None, 512, None, **options)
    keys = spaced_pages(132, stride)[:, part]
    with pytest.raises(ValueError, match=r"^k must have whole pages"):
        kernel.top_keys(q[..., :128], keys, torch.ones(1, 1, 2), 2, block_table=indices[0])


def use_pages(kernel, name, **options):
    """Return the width of the pages that a function takes, and a call of it on such pages."""
    q = torch.ones(1, 1, 2, 512, dtype=torch.bfloat16)
    indices = integers([[[0]]], "cpu")

    def write(cache):
        kernel.write_latent_cache(cache, q[0, 0, :1], indices[0, 0], **options)
        return cache.clone()

    def decode(cache):
        given = q, cache, None, None, 512, None
        return kernel.flash_mla_with_kvcache(*given, is_fp8_kvcache=True, indices=indices, **options)[0]

    def choose(cache):
        return kernel.top_keys(q[..., :128], cache, torch.ones(1, 1, 2), 2, block_table=indices[0], **options)

    return {"write": (584, write), "decode": (584, decode), "choose": (132, choose)}[name]


@pytest.mark.parametrize("name", ["write", "decode", "choose"])
def test_a_slice_of_one_page_is_refused(kernel, name):
    width, call = use_pages(kernel, name)
    whole = torch.zeros(2, 4, 1, width, dtype=torch.uint8)
    expected = call(whole)  # A call that is prepared for this cache must not admit the slice.
    longer = spaced_pages(width, 8 * width)
    with pytest.raises(ValueError, match="must have whole pages"):
        call(longer[0, :4][None])
    assert not longer.any()
    _, vouched = use_pages(kernel, name, whole_pages=True)
    assert torch.equal(vouched(whole[:1]), expected[:1])


@pytest.mark.parametrize("name", ["write", "decode", "choose"])
def test_an_exported_program_refuses_a_slice(kernel, name):
    width, call = use_pages(kernel, name)

    class Program(torch.nn.Module):
        def forward(self, cache):
            return call(cache)

    whole = torch.zeros(2, 4, 1, width, dtype=torch.uint8)
    program = torch.export.export(Program(), (whole,)).module()
    assert torch.equal(program(whole.clone()), call(whole.clone()))
    longer = spaced_pages(width, 8 * width)
    with pytest.raises(ValueError, match="must have whole pages"):
        program(longer[:, :4])
    assert not longer.any()


def test_an_indexers_whole_pages_may_lie_far_apart(kernel, portable_device):
    q, weights = torch.ones(1, 1, 2, 128).bfloat16(), torch.ones(1, 1, 2)
    scales = torch.randperm(16).float()
    keys = spaced_pages(132, 100 * 576, portable_device)
    keys.copy_(pack_pages(torch.ones(2, 8, 128).to(FP8), scales.view(2, 8)))
    given = q.to(portable_device), keys, weights.to(portable_device), 3
    table = integers([[0, 1]], portable_device)
    lists = kernel.top_keys(*given, block_table=table, whole_pages=True)
    assert lists.flatten().tolist() == sorted(scales.topk(3).indices.tolist())
    with pytest.raises(ValueError, match=r"^k must have whole pages"):
        kernel.top_keys(*given, block_table=table)


def test_whole_pages_may_lie_far_apart(kernel, device):
    spaced = spaced_pages(584, 100 * 576, device)
    dense = spaced.contiguous()
    rows = torch.randn(16, 512, device=device, dtype=torch.bfloat16)
    q = torch.randn(1, 1, 4, 512, device=device, dtype=torch.bfloat16)
    slots = torch.arange(16, device=device, dtype=torch.int32)
    options = {"is_fp8_kvcache": True, "indices": slots[None, None], "whole_pages": True}
    results = []
    for cache in (spaced, dense):
        kernel.write_latent_cache(cache, rows, slots, whole_pages=True)
        results.append(kernel.flash_mla_with_kvcache(q, cache, None, None, 512, None, **options))
    assert torch.equal(spaced, dense)
    assert results[0][0].any()
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_strided_tensors_and_a_cache_without_a_format(kernel, portable_device):
    device = portable_device
    rows, slots = torch.randn(576, 3, device=device).bfloat16().T, integers([7, 0, -1, 0, 2, 0], device)[::2]
    cache = torch.zeros(2, 4, 576, device=device, dtype=torch.bfloat16)
    kernel.write_latent_cache(cache, rows[:, None], slots)
    expected = torch.zeros_like(cache).view(8, 576)
    expected[7], expected[2] = rows[0], rows[2]
    assert_same_bits(cache.view(8, 576), expected)

    buffer = torch.zeros(2, 4, 1, 657, 2, dtype=torch.uint8, device=device)
    codes = buffer[..., 1:, 1]
    expected = expected_bytes(codes, rows, slots)
    kernel.write_latent_cache(codes, rows, slots)
    assert_same_bits(codes.flatten(1).cpu(), expected)
    assert buffer.sum() == codes.sum()


def test_versions_inference_mode_and_compilation(kernel, portable_device):
    rows, slots = torch.ones(1, 24, device=portable_device), integers([3], portable_device)
    cache = torch.zeros(1, 4, 1, 24, device=portable_device)
    loss = (cache * torch.ones_like(cache, requires_grad=True)).sum()
    kernel.write_latent_cache(cache, rows, slots)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    torch.compile(kernel.write_latent_cache, fullgraph=True, backend="aot_eager")(cache, rows * 2, slots - 2)
    assert cache[0, :, 0, 0].tolist() == [0, 2, 0, 1]
    with torch.inference_mode():
        served = torch.zeros_like(cache)
    kernel.write_latent_cache(served, rows, slots)
    kernel.write_latent_cache(served, rows[:0], slots[:0])
    assert served.sum() == 24


BAD = [
    ("cache", ValueError, lambda x: x[..., :655]),
    ("cache", ValueError, lambda x: x.new_zeros(2, 4, 1, 600)[..., :584]),
    ("cache", ValueError, lambda x: x.expand(2, 4, 2, 656)),
    ("cache", ValueError, lambda x: x[:1].expand(2, 4, 1, 656)),
    ("cache", ValueError, lambda x: x[0, :, 0]),
    ("cache", TypeError, lambda x: x.view(torch.float8_e5m2)),
    ("cache", TypeError, lambda x: x.half()),
    ("rows", ValueError, lambda x: x[:, :512]),
    ("rows", ValueError, lambda x: x[0]),
    ("rows", TypeError, lambda x: x.double()),
    ("rows", NotImplementedError, lambda x: x.clone().requires_grad_()),
    ("slots", ValueError, lambda x: x[:1]),
    ("slots", ValueError, lambda x: x.to("meta")),
    ("slots", TypeError, lambda x: x.float()),
    ("slots", TypeError, lambda x: x.tolist()),
]


def test_a_bad_argument_is_named(kernel):
    good = {"cache": torch.zeros(2, 4, 1, 656).byte(), "rows": torch.ones(2, 576), "slots": torch.arange(2)}
    for name, error, spoil in BAD:
        with pytest.raises(error, match=f"^{name} "):
            kernel.write_latent_cache(**good | {name: spoil(good[name])})
    assert not good["cache"].any()


def test_rows_that_move_within_their_cache(kernel, portable_device):
    rows = torch.randn(16, 64, device=portable_device)
    expected = torch.cat([rows[:1], rows[:15]])
    kernel.write_latent_cache(rows.view(2, 8, 64), rows[:15], torch.arange(1, 16, device=portable_device))
    assert torch.equal(rows, expected)
