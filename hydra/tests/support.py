"""Steering the plans, making inputs, and judging outputs."""

import gc
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from common.loading import SOURCE, forget_calls, internal, make_gpu, send_to_gpu_backend, variant_under_test

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
INTERPRETED_GPU = {"capability": (8, 0), "multiprocessors": 16, "shared_memory": 166912}


def pretend_gpu(kernel, patch, capability, multiprocessors, shared_memory):
    send_to_gpu_backend(kernel, patch, make_gpu(kernel, capability, multiprocessors, shared_memory))
    patch(internal(kernel, "_resident.cache"), "backend", lambda device: internal(kernel, "_resident.launch"))


def run_offline(kernel, program, *arguments):
    """Run one of the programs that compile with no GPU, and return what it prints last."""
    command = [sys.executable, Path(__file__).with_name(program), Path(kernel.__file__).parent, *map(str, arguments)]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def make_problem(kernel, options=(), **changes):
    """Return a plan's input: by default, one causal bf16 decoding step with 32 heads on 8 of 128."""
    types = internal(kernel, "_gpu.problem")
    problem = types.Problem(
        batch=1,
        heads=32,
        queries=1,
        head_dim=128,
        value_dim=changes.get("head_dim", 128),
        kv_heads=8,
        element_size=2,
        tf32=False,
        q_layout=types.Layout.MAPPABLE,
        kv_layout=types.Layout.MAPPABLE,
        options=internal(kernel, "_call.arguments").Options(softmax_scale=0.1, window_right=0, **dict(options)),
        indirect=False,
        packed=0,
        page_size=0,
        fp8=False,
    )
    return problem._replace(**changes)


def force_schedule(kernel, monkeypatch, *, tiles=None, splits=1, shares=False):
    """Replace the tuned tiles and split count, so that small inputs reach every path."""
    plan, tuning = internal(kernel, "_gpu.portable.plan"), internal(kernel, "_gpu.portable.tuning")

    def schedule(problem, gpu):
        chosen = tuning.Tiles(*tiles) if tiles else tuning.schedule(problem, gpu).tiles
        return tuning.Schedule(chosen, splits, 1, shares)

    monkeypatch.setattr(plan, "schedule", schedule)
    forget_calls(kernel, monkeypatch.setattr)


def force_path(kernel, patch, hopper):
    for rule in ("forward_pays", "listed_pays", "backward_pays"):
        patch(internal(kernel, "_gpu.hopper.plan"), rule, lambda *_: hopper)
    latent = internal(kernel, "_gpu.latent.hopper")
    why_not = getattr(latent.why_not, "original", latent.why_not)

    def forced(problem):
        return why_not(problem) if hopper else "a test wants the portable kernels"

    forced.original = why_not
    patch(latent, "why_not", forced)
    forget_calls(kernel, patch)


REFERENCES = runpy.run_path(str((SOURCE if SOURCE.exists() else variant_under_test()) / "_reference.py"))
reference = REFERENCES["attention"]


def random_qkv(device, batch=1, heads=4, kv_heads=2, queries=1, keys=200, dim=64, dtype=torch.bfloat16, v_dim=None):
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, v_dim or dim)
    return [torch.randn(batch, *shape, dtype=dtype, device=device) for shape in shapes]


def index_qkv(device, queries, keys, batch=1):
    """With q = 0 and V[j] = j, the output is the mean index of the visible keys."""
    q, k, _ = random_qkv(device, batch, 1, 1, queries, keys, 16, torch.float32)
    return q * 0, k, torch.arange(keys, device=device)[:, None] + k * 0


def shifted(x):
    """Return a contiguous copy whose address is one element past an aligned one."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_right(result, q, k, v, **options):
    """`result` is an output, or an output and its lse.

    Rounding the weights and then the output moves an element by at most eps times the weighted mean of |v|. That bound
    is loose for long rows, whose errors cancel, so the RMS error must also be within eps of the RMS output.
    """
    out, lse = result if isinstance(result, tuple) else (result, None)
    expected, expected_lse = reference(q, k, v, **options)
    magnitude, _ = reference(q, k, v.double().abs(), **options)
    eps = 1e-5 if q.dtype == torch.float32 else torch.finfo(q.dtype).eps  # In fp32, the scores' error dominates.
    assert (out.shape, out.dtype, out.device) == (expected.shape, q.dtype, q.device)
    assert out.is_contiguous()
    wrong = ~((out - expected).abs() <= 1.05 * eps * magnitude.abs() + 1e-7)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"
    assert (out - expected).norm() <= eps * expected.norm() + 1e-7
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-5)


def flip(x):
    """Between hydra's order of dims and FlashAttention's."""
    return x.transpose(1, 2)


def assert_right_flash(result, q, k, v, **options):
    """For tensors in FlashAttention's order, and `options` in hydra's terms."""
    out, lse = result[:2]
    assert out.is_contiguous()
    assert_right((flip(out).contiguous(), lse), flip(q), flip(k), flip(v), **options)


def starts(lengths, device):
    return torch.tensor([0, *lengths], dtype=torch.int32, device=device).cumsum(0, dtype=torch.int32)


def paginate(caches, page_size):
    """Caches `[B, T, Hkv, D]` as shuffled pages, among some that hold NaN, and their table."""
    batch, tokens = caches[0].shape[:2]
    count, device = batch * tokens // page_size, caches[0].device
    table = torch.randperm(count + 2, device=device)[:count]
    pools = [torch.full((count + 2, page_size, *x.shape[2:]), torch.nan, device=device) for x in caches]
    for pool, dense in zip(pools, caches, strict=True):
        pool[table] = dense.float().reshape(count, *pool.shape[1:])
    return [pool.to(caches[0].dtype) for pool in pools], table.view(batch, -1).int()


def runs_on_cpu_backend(kernel, tensor):
    """The interpreter's tensors are on the CPU too, but its host does not read the indices."""
    return internal(kernel, "_route.calls").backend(tensor) is internal(kernel, "_cpu")


def capture(function):
    gc.collect()  # A failed test leaves its graphs behind, and one that died during a capture would break it.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def check(kernel, q, k, v, **options):
    assert_right(kernel.hydra(q, k, v, return_lse=True, **options), q, k, v, **options)


def sample_results(kernel):
    """Return the results of a few calls that reach most kinds of arithmetic in the device code."""
    torch.manual_seed(0)
    q, k, v = (x.requires_grad_() for x in random_qkv("cpu", 1, 2, 1, 40, 70, 16))
    out = kernel.hydra(q, k, v, sliding_window=30, sink_tokens=2, softcap=5.0)
    grads = torch.autograd.grad(out, (q, k, v), torch.randn_like(out))
    (k_pages, v_pages), table = paginate([flip(x.detach())[:, :64].to(FP8) for x in (k, v)], 16)
    paged = kernel.flash_attn_with_kvcache(
        flip(q.detach())[:, :1], k_pages, v_pages, cache_seqlens=50, block_table=table
    )
    return [out.detach(), *grads, paged]
