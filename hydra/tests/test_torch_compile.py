from pathlib import Path

import pytest
import torch
from common.loading import internal, load_copy
from support import assert_same_bits, flip, paginate, random_qkv, starts
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def layer(kernel):
    def run(q, k, v, lengths, sinks):
        plain = kernel.hydra(q * 2, k, v)
        options = {"sliding_window": 50, "sink_tokens": 2, "softcap": 9.0, "scale": 0.1, "return_lse": True}
        out, lse = kernel.hydra(q, k, v, kv_lengths=lengths, sink_logits=sinks, **options)
        return plain, *kernel.merge_states([out, plain], [lse, lse + 1])

    return run


def inputs(device, **shape):
    q, k, v = random_qkv(device, batch=2, **shape)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    return q, k, v, torch.tensor([150, 20], device=device), torch.randn(4, device=device)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_equals_eager(kernel, device, queries, dynamic):
    arguments = inputs(device, queries=queries)
    backend = "inductor" if device == "cuda" else "aot_eager"  # On the CPU, Inductor needs a C++ compiler.
    compiled = torch.compile(layer(kernel), fullgraph=True, dynamic=dynamic, backend=backend)
    assert_same_bits(compiled(*arguments), layer(kernel)(*arguments))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "jit"])
def test_tracers_record_calls_that_have_run_eagerly(kernel, device, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    run, example, arguments = layer(kernel), inputs(device), inputs(device)
    expected = run(*arguments)
    if tracer == "jit":
        traced = torch.jit.trace(run, example)
    else:
        traced = make_fx(run, pre_dispatch=tracer == "pre_dispatch")(*example)
    assert "attention" in str(traced.graph) and "merge_states" in str(traced.graph)
    assert_same_bits(traced(*arguments), expected)


def test_a_growing_cache_settles_on_one_dynamic_graph(kernel):
    counter = CompileCounter()
    compiled = torch.compile(kernel.hydra, fullgraph=True, backend=counter)
    for keys in range(10, 40):
        qkv = random_qkv("cpu", keys=keys)
        assert_same_bits(compiled(*qkv, sliding_window=20), kernel.hydra(*qkv, sliding_window=20))
    assert counter.frame_count == 2


def test_two_revisions_compile_in_one_process(kernel, tmp_path):
    arguments = inputs("cpu")
    for name in ("_hydra_one", "_hydra_two"):
        revision = load_copy(Path(kernel.__file__).parent, tmp_path, name)
        compiled = torch.compile(layer(revision), fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(*arguments), layer(kernel)(*arguments))
        q, k, v, lengths, sinks = arguments
        operator = getattr(torch.ops, name).attention.default
        types = internal(revision, "_call.arguments")
        options = types.Options(softmax_scale=0.1, window_left=7, window_right=0, sink_tokens=1, return_lse=True)
        torch.library.opcheck(operator, (q.detach().requires_grad_(), k, v, *types.Extras(lengths, sinks), *options))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compiler(request):
    backend = "inductor" if request.param == "cuda" else "aot_eager"
    return request.param, lambda function, **options: torch.compile(
        function, fullgraph=True, backend=backend, **options
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_gradients_equal_eager_ones(kernel, compiler, dynamic):
    device, compiled = compiler
    q, k, v, lengths, sinks = inputs(device, queries=40)
    cu_q, cu_k, leaves = starts([15, 25], device), starts([80, 120], device), [q, k, v, sinks]

    def run(q, k, v, sinks):
        packed = (x[0].transpose(0, 1) for x in (q, k, v))
        return (
            *kernel.hydra(q, k, v, kv_lengths=lengths, sink_logits=sinks, sliding_window=50, return_lse=True),
            kernel.flash_attn_func(flip(q), flip(k), flip(v), causal=True),
            kernel.flash_attn_varlen_func(*packed, cu_q, cu_k, 25, 120, window_size=(9, 3), s_aux=sinks),
        )

    expected = run(*(x.requires_grad_() for x in leaves))
    results, grads = compiled(run, dynamic=dynamic)(*leaves), [torch.randn_like(x) for x in expected]
    assert_same_bits(results, expected)
    # Each sums three gradients, in its own order.
    actual, wanted = (torch.autograd.grad(outputs, leaves, grads) for outputs in (results, expected))
    torch.testing.assert_close(actual, wanted, rtol=0.02, atol=0.02)


def test_a_maximum_that_only_the_running_graph_knows(kernel):
    def run(q, k, v, cu):
        most = cu.diff().max().item()
        return kernel.flash_attn_varlen_func(q, k, v, cu, cu, most, most, causal=True)

    arguments = *(flip(x)[0] for x in random_qkv("cpu", queries=9, keys=9)), starts([4, 5], "cpu")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_same_bits(torch.compile(run, fullgraph=True, backend="aot_eager")(*arguments), run(*arguments))


def test_a_compiled_step_appends_in_place(kernel, compiler):
    device, compiled = compiler
    q, k, v = map(flip, random_qkv(device, batch=2, keys=32))
    pools, table = paginate([k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)], 8)
    lengths, angles = torch.tensor([3, 17], device=device), torch.rand(2, 32, 16, device=device)

    def step(k_pool, v_pool):
        options = {"block_table": table, "causal": True, "k_scale": 0.5}
        return kernel.flash_attn_with_kvcache(q, k_pool, v_pool, k[:, :1], v[:, :1], *angles, lengths, **options)

    copies = [pool.clone() for pool in pools]
    assert_same_bits(compiled(step)(*copies), step(*pools))
    assert_same_bits(*([x.view(torch.uint8) for x in each] for each in (copies, pools)))


@pytest.mark.gpu
def test_reduce_overhead_as_the_first_call(kernel, tmp_path):
    """A fresh copy has no scratch yet, and must not leave any in the compiler's private pool."""
    fresh = load_copy(Path(kernel.__file__).parent, tmp_path, "_hydra_graphed")
    compiled = torch.compile(layer(fresh), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        arguments = inputs("cuda", keys=3000)
        assert_same_bits(compiled(*arguments), layer(kernel)(*arguments))
