"""An e4m3 q, which the GPU backend widens into the output and attends to in place."""

import pytest
import torch
from common.loading import forget_calls, internal
from requests_in_flight import make_batch, spoiled
from support import FP8, assert_right_flash, assert_same_bits, flip, force_schedule, random_qkv

# At this head dim, no product is in 8 bits. `test_eight_bit_pages.py` has the calls in which they are.
DIM = 80


def run_out(*_, **__):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("queries", "keys"),
    [([1, 70, 0, 3, 1], [700, 600, 9, 2, 0]), ([4, 4], [800, 30]), ([1, 1, 1], [700, 0, 33])],
    ids=["mixed", "drafts", "decoding"],
)
def test_a_packed_batch_has_the_bits_of_bf16_queries(kernel, device, queries, keys):
    batch = make_batch(device, queries, keys, padding=3 * (1 in queries), dim=DIM, dtype=FP8)
    cache = batch.paged(16)
    codes = batch.q.view(torch.uint8).clone()
    result = batch.serve(kernel, cache, out=spoiled(batch.q))
    batch.judge(result)
    assert_same_bits(result, batch.serve(kernel, cache, q=batch.q.bfloat16()))
    assert torch.equal(batch.q.view(torch.uint8), codes)


@pytest.mark.parametrize(("queries", "splits", "shares"), [(2, 3, False), (2, 5, True), (40, 3, False)])
def test_every_split_reads_its_queries_before_they_are_overwritten(
    kernel, triton_device, monkeypatch, queries, splits, shares
):
    force_schedule(kernel, monkeypatch, splits=splits, shares=shares)
    q, k, v = (flip(x).to(FP8) for x in random_qkv(triton_device, batch=2, queries=queries, keys=400, dim=32))
    lengths = torch.tensor([400, 150], dtype=torch.int32, device=triton_device)
    result = kernel.flash3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True, return_softmax_lse=True)
    assert_right_flash(result, q.bfloat16(), k, v, kv_lengths=lengths)


def test_a_run_that_follows_a_failed_one_starts_from_the_queries(kernel, triton_device, monkeypatch):
    """A Hopper kernel may fail after the decoding kernel has written its rows. The portable kernels then run."""

    def run_twice(operation, specialised, portable, *_):
        return lambda *arguments: [portable.run(*arguments) for _ in range(2)]

    monkeypatch.setattr(internal(kernel, "_common.trust"), "prefer", run_twice)
    forget_calls(kernel, monkeypatch.setattr)
    batch = make_batch(triton_device, [1, 9], [40, 20], dim=DIM, dtype=FP8)
    batch.judge(batch.serve(kernel, batch.paged(16)))


@pytest.mark.parametrize("view", [lambda x: x[:, :4, 1:17], lambda x: x[:, 2:6, :16], lambda x: x[:, ::2, ::2]])
def test_neither_q_nor_out_need_be_dense(kernel, device, view):
    batch = make_batch(device, [1, 9], [40, 20], dtype=FP8)
    wide = torch.randn(10, 8, 32, device=device).to(FP8)
    batch.q = view(wide)
    for out in (None, view(spoiled(wide))):
        batch.judge(batch.serve(kernel, batch.paged(16), out=out))


def test_an_error_leaves_the_buffer_alone(kernel, device):
    batch = make_batch(device, [1, 9], [40, 20], dtype=FP8)
    out = spoiled(batch.q)
    with pytest.raises(ValueError, match=r"^softcap "):
        batch.serve(kernel, batch.paged(16), out=out, softcap=-1.0)
    assert out.isnan().all()


@pytest.mark.parametrize("packed", [False, True])
def test_a_lack_of_memory_leaves_the_buffer_alone(kernel, blind_device, monkeypatch, packed):
    batch = make_batch(blind_device, [1, 9] if packed else [1, 1], [900, 20], dim=DIM, dtype=FP8)
    k, v, table = batch.paged(16)
    q = batch.q if packed else batch.q[:, None]
    out = spoiled(q)
    options = {"page_table": table, "cache_seqlens": batch.lengths, "cu_seqlens_q": batch.cu_q if packed else None}
    kernel.flash3.flash_attn_with_kvcache(q, k, v, **options)  # An untested Triton's first call also runs a sample.
    monkeypatch.setattr(internal(kernel, "_common.runtime"), "allocate", run_out)
    monkeypatch.setattr(internal(kernel, "_common.splits.scratch"), "borrow", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        kernel.flash3.flash_attn_with_kvcache(q, k, v, **options, out=out)
    assert out.isnan().all()


def test_packed_decoding_copies_q_before_it_blanks_the_buffer(kernel, triton_device, monkeypatch):
    batch = make_batch(triton_device, [1, 1], [40, 20], dim=DIM, dtype=FP8)
    out = spoiled(batch.q)
    monkeypatch.setattr(internal(kernel, "_gpu.portable.forward"), "widened", run_out)
    with pytest.raises(torch.OutOfMemoryError):
        batch.serve(kernel, batch.paged(16), out=out)
    assert out.isnan().all()


@pytest.mark.parametrize("width", [DIM, DIM + 8])
def test_a_buffer_from_inference_mode_serves_outside_it(kernel, device, width):
    batch = make_batch(device, [1, 9], [40, 20], dim=DIM, dtype=FP8)
    with torch.inference_mode():
        out = spoiled(batch.q.new_empty(10, 4, width))[..., :DIM]
    batch.judge(batch.serve(kernel, batch.paged(16), out=out))


def test_tracers_see_a_bf16_output(kernel):
    torch._dynamo.reset()
    qkv = [flip(x).to(FP8) for x in random_qkv("cpu", queries=3, keys=9, dim=16)]
    function = kernel.flash3.flash_attn_func
    assert function(*(x.to("meta") for x in qkv)).dtype == torch.bfloat16
    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(*qkv), function(*qkv))


def test_a_backward_pass_raises(kernel, portable_device):
    q, k, v = (flip(x).to(FP8) for x in random_qkv(portable_device, queries=3, keys=9, dim=16))
    out = kernel.flash3.flash_attn_func(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match=r"^an FP8 cache has no backward pass"):
        out.sum().backward()


def test_only_the_adapters_take_it(kernel):
    """The other functions have no argument for its scale."""
    qkv = [x.to(FP8) for x in random_qkv("cpu", heads=2, queries=2, keys=2, dim=16)]
    for function in (kernel.hydra, kernel.flash_attn_with_kvcache):
        with pytest.raises(TypeError, match=r"^q must be bfloat16, float16 or float32"):
            function(*qkv)


def test_the_kernels_read_it_from_the_output(kernel, blind_device, monkeypatch):
    launcher = internal(kernel, "_common.launcher").Launcher
    run = launcher._run_through_triton
    addresses = set()

    def record(self, *arguments, **named):
        if "q" in named:
            addresses.add(named["q"].data_ptr())
        run(self, *arguments, **named)

    batch = make_batch(blind_device, [1, 9], [40, 20], dim=DIM, dtype=FP8)
    cache = batch.paged(16)
    batch.serve(kernel, cache)  # An untested Triton's first call also runs a sample.
    monkeypatch.setattr(launcher, "_run_through_triton", record)  # Each launcher's first launch goes through this.
    forget_calls(kernel, monkeypatch.setattr)
    out, _ = batch.serve(kernel, cache)
    assert addresses == {out.data_ptr()}


@pytest.mark.gpu
def test_a_large_batch_takes_at_most_64_mb(kernel, gpu_path):
    queries, keys = [16_384] + [1] * 7, [16_384] * 8
    batch = make_batch(gpu_path, queries, keys, heads=32, kv_heads=8, dim=112, dtype=FP8)
    cache = batch.paged(16)
    expected = batch.serve(kernel, cache, q=batch.q.bfloat16())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = batch.serve(kernel, cache)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes <= 64e6
    assert_same_bits((out, lse), expected)
