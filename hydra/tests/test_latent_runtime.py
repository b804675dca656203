"""How the latent functions meet the rest of torch: tracers, subclasses, gradients, CUDA graphs and other processes."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.loading import internal
from latent_cases import integers, make_cache, make_paged, random_lists
from support import assert_same_bits, capture, starts
from test_torch_policy import Watch, Wrapped
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode


def small(device, tokens=2):
    q = torch.randn(tokens, 1, 3, 320, dtype=torch.float16, device=device)
    cache = torch.randn(2, 8, 1, 320, dtype=torch.float16, device=device)
    indices = torch.arange(tokens * 5, dtype=torch.int32, device=device).view(tokens, 1, 5)
    return q, cache, indices, torch.ones(tokens, 2, dtype=torch.int32, device=device)


def calls(kernel, q, cache, indices, table):
    """Every function's results."""
    lengths, rows = table[:, 0] * 11, cache.flatten(0, 1)
    qv, v, q_rope, k = q[..., :256], cache[..., :256], q[..., 256:], cache[..., 256:]
    return (
        *kernel.flash_mla_with_kvcache(q, cache, table, lengths, 256, *kernel.get_mla_metadata(), causal=True),
        *kernel.flash_mla_with_kvcache(q, cache, None, None, 256, None, indices=indices),
        *kernel.flash_mla_sparse_fwd(q[:, 0], rows, indices, 0.1, 256),
        kernel.sparse_attention(q[:, 0], rows[:, 0], indices[:, 0], value_dim=256),
        kernel.flash3.flash_attn_with_kvcache(q_rope, k, v, qv=qv, page_table=table, out=torch.empty_like(qv)),
    )


def test_meta_and_fake_tensors_give_shapes(kernel):
    expected = [(x.shape, x.stride(), x.dtype) for x in calls(kernel, *small("cpu"))]
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for inputs in (small("meta"), map(mode.from_tensor, small("cpu"))):
        assert [(x.shape, x.stride(), x.dtype) for x in calls(kernel, *inputs)] == expected


def test_modes_subclasses_and_negated_views(kernel, portable_device):
    q, *rest = small(portable_device)
    expected = calls(kernel, q, *rest)
    with Watch() as watch:
        assert_same_bits(calls(kernel, q, *rest), expected)
    assert "latent_attention" in watch.seen
    assert_same_bits(calls(kernel, torch._neg_view(-q), *rest), expected)
    kv, indices = rest[0].view(16, 320), rest[1][:, 0]
    assert_same_bits(kernel.sparse_attention(q[:, 0], Wrapped(kv), indices, value_dim=256), expected[-2])
    with torch.autocast(portable_device):
        assert_same_bits(calls(kernel, q, *rest), expected)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(lambda q: calls(kernel, q, *rest))(q[None])


def test_one_compiled_graph_serves_every_batch_size(kernel):
    compiled = torch.compile(lambda *inputs: calls(kernel, *inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (4, 6, 7):
        inputs = small("cpu", tokens)
        with torch.compiler.set_stance("default" if tokens == 4 else "fail_on_recompile"):
            assert_same_bits(compiled(*inputs), calls(kernel, *inputs))


def test_a_compiled_step_writes_fp8_and_decodes_from_it(kernel):
    def step(cache, rows, slots, q, indices):
        kernel.write_latent_cache(cache, rows, slots)
        return kernel.flash_mla_with_kvcache(q, cache, None, None, 512, None, is_fp8_kvcache=True, indices=indices)

    caches = [torch.zeros(2, 4, 1, 584, dtype=torch.uint8) for _ in range(2)]
    inputs = torch.randn(2, 512), torch.tensor([6, 1]), torch.randn(1, 1, 3, 512).bfloat16(), torch.tensor([[[1, 6]]])
    assert_same_bits(
        torch.compile(step, fullgraph=True, backend="aot_eager")(caches[0], *inputs), step(caches[1], *inputs)
    )
    assert_same_bits(*caches)


@pytest.mark.parametrize("watched", [False, True])
def test_only_sparse_attention_has_a_backward_pass(kernel, watched):
    q, *rest = small("cpu")
    with Watch() if watched else torch.enable_grad():
        *others, trained, with_qv = calls(kernel, q.requires_grad_(), *rest)
    assert torch.autograd.grad(trained.sum(), q)[0].any()
    for result in (*others, with_qv):
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            result.sum().backward(retain_graph=True)


def test_writing_a_buffer_invalidates_a_backward_pass_that_saved_it(kernel, portable_device):
    q, cache, indices, _ = small(portable_device)
    out = q.new_zeros(2, 1, 3, 256)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    kernel.flash_mla_with_kvcache(q, cache, None, None, 256, None, indices=indices, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_that_requires_grad_can_be_changed_in_place(kernel, portable_device):
    q = torch.randn(2, 3, 32, device=portable_device, requires_grad=True)
    indices = torch.ones(2, 1, dtype=torch.int32, device=portable_device)
    out = kernel.sparse_attention(q, q[0], indices, value_dim=32)
    torch.testing.assert_close(out.mul_(2), 2 * q[0, 1].expand(2, 3, 32))


def test_flops(kernel):
    q, cache, indices, table = small("meta")
    with FlopCounterMode(display=False) as counter:
        calls(kernel, q, cache, indices, table)
    assert counter.get_total_flops() == 2 * 3 * (16 + 5 + 5 + 5 + 16) * 2 * (320 + 256)
    with FlopCounterMode(display=False) as counter:
        kernel.flash_mla_with_kvcache(q.expand(2, 3, 3, 320), cache, table, table[:, 0], 256, None, causal=True)
    assert counter.get_total_flops() == 2 * 3 * (14 + 15 + 16) * 2 * (320 + 256)


def test_a_warm_call_is_not_prepared_again_and_a_growing_cache_leaves_few_behind(kernel, monkeypatch):
    backend, prepared = internal(kernel, "_cpu"), []
    prepare = backend.prepare_latent
    monkeypatch.setattr(backend, "prepare_latent", lambda *call: prepared.append(1) or prepare(*call))
    monkeypatch.setattr(internal(kernel, "_common.prepared"), "known", known := {})
    for keys in range(1, 101):
        for _ in range(2):
            kernel.sparse_attention(torch.ones(1, 1, 16), torch.ones(keys, 16), torch.zeros(1, 1).int(), value_dim=16)
    assert len(prepared) == 100
    assert sum(map(len, known.values())) <= internal(kernel, "_route.latent_calls").MAX_SIGNATURES


@pytest.mark.parametrize("heads", [16, 64])
def test_one_graph_serves_any_lengths(kernel, gpu_path, heads):
    case = make_paged("cuda", [1] * 4, [9000] * 4, heads=heads)
    q, k, v, qv = case.parts(512)
    offsets = starts([1] * 4, "cuda")

    def step():
        options = {"cache_seqlens": case.lengths, "page_table": case.table, "cu_seqlens_q": offsets, "causal": True}
        return *case.decode(kernel), *kernel.flash3.flash_attn_with_kvcache(
            q, k, v, qv=qv, return_softmax_lse=True, **options
        )

    step()
    graph, results = capture(step)
    for lengths in ([9000, 1, 0, 70], [5, 5, 5, 5], [0, 0, 0, 0], [3000, 9000, 2999, 9000]):
        case.lengths.copy_(integers(lengths, "cuda"))
        case.q.normal_()
        graph.replay()
        assert_same_bits(results, step())


@pytest.mark.parametrize("heads", [16, 32, 128])
def test_decoding_beside_a_busy_process(kernel, gpu_path, heads):
    case = make_paged("cuda", [1] * 3, [20000, 700, 9000], heads=heads)
    cache, _ = make_cache("cuda", 64, 64, 656)
    q, indices = torch.randn(32, 2, heads, 576, device="cuda").bfloat16(), random_lists("cuda", (32, 2, 2048), 4096)
    options = {"is_fp8_kvcache": True, "indices": indices}

    def steps():
        dense = [case.decode(kernel)[0] for _ in range(10)]
        return dense + [kernel.flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)[0] for _ in range(10)]

    assert disturbed_runs(steps, torch.equal, repeats=20) == 0
