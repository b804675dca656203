"""The gradients of `sparse_attention`, judged by autograd through dense attention in fp64."""

import pytest
import torch
from common.busy_gpu import disturbed_runs
from common.loading import deterministic, internal, kernels_of, pass_first_use
from gradient_checks import assert_gradients, gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, capture, shifted
from torch.utils.flop_counter import FlopCounterMode

ORDERS = pytest.mark.parametrize("ordered", [False, True], ids=["atomic", "ordered"])


@pytest.fixture(autouse=True)
def _steer_the_families(request, kernel, monkeypatch):
    """`hopper` takes the warp-specialised kernels at any width, and `cuda` never."""
    parameters = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    if "cuda" in parameters or "hopper" in parameters:
        monkeypatch.setattr(internal(kernel, "_gpu.sparse_gradients.hopper"), "pays", lambda _: "hopper" in parameters)


def dense_attention(q, kv, indices, value_dim, scale, sink_logits=None):
    """Every query meets every row, whose exponential counts as often as the query lists it."""
    counts = (indices[:, :, None] == torch.arange(len(kv), device=kv.device)).sum(1).double()
    kv = torch.where(counts.any(0)[:, None], kv, 0.0)
    logits = q @ kv.T * scale + counts.log()[:, None]
    sinks = q.new_full(q.shape[1:2], -torch.inf) if sink_logits is None else sink_logits
    logits = torch.cat((logits, sinks[:, None].expand(len(q), -1, 1)), -1)
    empty = (logits == -torch.inf).all(-1)
    logits = logits.masked_fill(empty[..., None], 0.0)
    weights = logits.softmax(-1)[..., :-1].masked_fill(empty[..., None], 0.0)
    return weights @ kv[:, :value_dim], logits.logsumexp(-1).masked_fill(empty, -torch.inf)


def inputs(device, queries=3, heads=5, keys=40, listed=20, dim=24, dtype=torch.bfloat16):
    q = torch.randn(queries, heads, dim, dtype=dtype, device=device)
    kv = torch.randn(keys, dim, dtype=dtype, device=device)
    return q, kv, torch.randint(-2, keys + 2, (queries, listed), dtype=torch.int32, device=device)


def attention_of(kernel, indices, value_dim=16, scale=None):
    def attend(q, kv, sink_logits=None):
        options = {"value_dim": value_dim, "scale": scale, "sink_logits": sink_logits}
        return kernel.sparse_attention(q, kv, indices, return_lse=True, **options)

    return attend


def loss_weights(q, value_dim=16):
    return [q.new_empty(*q.shape[:2], value_dim).normal_(), torch.randn(q.shape[:2], device=q.device)]


def check(kernel, q, kv, indices, value_dim=16, scale=None, sinks=None, weights=None):
    """Return the gradients, once they have been judged."""
    leaves = [q, kv] if sinks is None else [q, kv, sinks]
    weights = weights or loss_weights(q, value_dim)
    scale = scale or q.shape[-1] ** -0.5

    def right(q, kv, *sinks):
        return dense_attention(q, kv, indices, value_dim, scale, *sinks)

    actual = gradients(attention_of(kernel, indices, value_dim, scale), leaves, weights)
    assert [x.dtype for x in actual] == [x.dtype for x in leaves]
    assert_gradients(actual, gradients(right, [x.double() for x in leaves], weights), q.dtype)
    return actual


def test_a_sink_of_infinity_takes_all_the_weight(kernel, device):
    q, kv, indices = inputs(device)
    sinks = torch.tensor([torch.inf, 0.5, -torch.inf, torch.inf, 2.0], device=device)
    weights = loss_weights(q)
    expected = check(kernel, q, kv, indices, sinks=sinks.clamp(max=200), weights=weights)
    actual = gradients(attention_of(kernel, indices), [q, kv, sinks], weights)
    assert not actual[0][:, sinks == torch.inf].any()
    assert_gradients(actual, [x.double() for x in expected], q.dtype)


@settings(max_examples=12)
@given(
    queries=st.integers(1, 4),
    heads=st.integers(1, 16),
    keys=st.integers(1, 300),
    listed=st.integers(1, 280),
    has_sinks=st.booleans(),
    through_lse=st.booleans(),
    ordered=st.booleans(),
)
def test_random_cases(kernel, device, queries, heads, keys, listed, has_sinks, through_lse, ordered):
    torch.manual_seed(keys)
    q, kv, indices = inputs(device, queries, heads, keys, listed)
    sinks = torch.randn(heads, device=device) + 2 if has_sinks else None
    with deterministic(ordered):
        check(kernel, q, kv, indices, sinks=sinks, weights=loss_weights(q)[: 1 + through_lse])


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype", "ordered"),
    [
        (16, 576, 512, torch.bfloat16, False),
        (130, 576, 512, torch.bfloat16, False),  # The second team has two heads.
        (130, 576, 512, torch.bfloat16, True),
        (24, 640, 512, torch.float16, False),
        (40, 21, 21, torch.float32, True),  # No row is aligned.
    ],
)
def test_heads_and_widths(kernel, device, heads, dim, value_dim, dtype, ordered):
    listed = 100 if device == "cpu" else 700  # On a GPU, every ring then goes round several times.
    q, kv, indices = inputs(device, queries=2, heads=heads, keys=300, listed=listed, dim=dim, dtype=dtype)
    with deterministic(ordered):
        check(kernel, q, kv, indices, value_dim, sinks=torch.randn(heads, device=device))


@pytest.mark.kernels_ci
@ORDERS
def test_what_is_not_listed_gets_zeros(kernel, device, ordered):
    q, kv, indices = inputs(device, queries=4, listed=260)
    indices = indices.long() % 20 + 10
    indices[0] = torch.tensor([-1, 40, 2**31 - 1, 2**32 + 5, -(2**32) + 5] * 52)  # Some are keys in 32 bits.
    indices[1, :-1] = -1
    indices[2, 3:] = -1
    kv[:10] = kv[30:] = torch.nan
    with deterministic(ordered):
        grad_q, grad_kv = check(kernel, q, kv, indices)
    assert not grad_q[0].any()
    assert not grad_kv[:10].any()
    assert not grad_kv[30:].any()


@ORDERS
def test_nan_reaches_only_its_own_query_and_keys(kernel, device, ordered):
    q, kv, _ = inputs(device)
    indices = torch.tensor([[0, 1, -1], [2, 3, -1], [-1, -1, -1]], dtype=torch.int32, device=device)
    q[0, 0, 0] = q[2] = torch.nan
    with deterministic(ordered):
        grad_q, grad_kv = gradients(attention_of(kernel, indices), [q, kv], loss_weights(q))
    assert grad_q[0, 0].isnan().all()
    assert grad_kv[:2].isnan().all()
    assert grad_q[1].isfinite().all()
    assert grad_kv[2:].isfinite().all()
    assert not grad_q[2].any()


@ORDERS
def test_a_key_that_fills_many_stretches(kernel, device, ordered):
    q, kv, indices = inputs(device, queries=9, listed=128)
    indices[:, 28:] = 7
    with deterministic(ordered):
        check(kernel, q, kv, indices)


@pytest.mark.parametrize(("ordered", "section"), [(False, 1), (False, 2), (True, 1)])
def test_chunks_sections_and_sorted_lists(kernel, blind_device, monkeypatch, ordered, section):
    chunks = internal(kernel, "_gpu.sparse_gradients.chunks")
    monkeypatch.setattr(chunks, "CACHED_SUMS_BYTES", 0)
    targets = chunks.Targets
    monkeypatch.setattr(chunks, "Targets", lambda **fields: targets(**fields)._replace(section=section))
    monkeypatch.setattr(chunks.Backward, "_queries_per_chunk", lambda *_: 3)
    q, kv, indices = inputs(blind_device, queries=5, heads=16, listed=140, dim=576)
    indices[1, :130] = -1
    with deterministic(ordered):
        check(kernel, q, kv, indices, value_dim=512)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sink", [None, 0.0, 3e6])
def test_huge_logits_keep_their_weights(kernel, device, sign, sink):
    """Three keys tie, so each has a third of the weight. The lse cannot hold the logarithm of 3."""
    q, kv, _ = inputs(device, queries=1, heads=2, keys=3)
    q[..., :16] = 0
    q[..., 16:] = 512 * sign
    kv[:, 16:] = 512
    indices = torch.tensor([[2, 0, -1, 1]], dtype=torch.int32, device=device)
    sinks = None if sink is None else torch.full((2,), sink, device=device)
    grad_out = loss_weights(q)[0]
    _, grad_kv = gradients(lambda q, kv: attention_of(kernel, indices, scale=1.0)(q, kv, sinks), [q, kv], [grad_out])
    share = 1 / 3 if sink is None or sink < sign * 2**21 else 0.0
    expected = (grad_out.float().sum((0, 1)) * share).expand(3, -1)
    torch.testing.assert_close(grad_kv[:, :16].float(), expected, rtol=0.01, atol=0.01)


def test_strided_and_shifted_tensors(kernel, device):
    q, kv, indices = inputs(device)
    wide_kv = torch.cat((kv, kv * torch.nan), 1)[:, :24]
    weights = [q.new_ones(()).expand(3, 5, 16), torch.randn(5, 3, device=device).T]
    check(kernel, shifted(q), wide_kv, indices.T.contiguous().T, weights=weights)
    check(kernel, q.transpose(0, 1).contiguous().transpose(0, 1), kv, indices[:1].expand(3, -1))


def test_a_loss_of_the_lse_alone(kernel, device):
    q, kv, indices = inputs(device)
    leaves = [q, kv, torch.randn(5, device=device)]
    weights = loss_weights(q)[1:]
    actual = gradients(lambda *x: attention_of(kernel, indices)(*x)[1:], leaves, weights)

    def right(q, kv, sinks):
        return dense_attention(q, kv, indices, 16, 24**-0.5, sinks)[1:]

    assert_gradients(actual, gradients(right, [x.double() for x in leaves], weights), q.dtype)


@pytest.mark.parametrize("empty", ["queries", "keys", "listed"])
def test_empty_inputs(kernel, device, empty):
    q, kv, indices = inputs(device, **{empty: 0})
    weights = loss_weights(q)
    grads = gradients(attention_of(kernel, indices), [q, kv, torch.randn(5, device=device)], weights)
    assert_same_bits(grads[:2], (torch.zeros_like(q), torch.zeros_like(kv)))
    torch.testing.assert_close(grads[2], weights[1].sum(0))


def test_second_derivatives_are_refused(kernel, portable_device):
    q, kv, indices = inputs(portable_device)
    out, _ = attention_of(kernel, indices)(q.requires_grad_(), kv)
    (grad_q,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second-order"):
        grad_q.sum().backward()


def test_changed_indices_are_noticed(kernel):
    q, kv, indices = inputs("cpu")
    out, _ = attention_of(kernel, indices)(q.requires_grad_(), kv)
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_compiled_training_equals_eager(kernel, portable_device):
    torch.compiler.reset()
    q, kv, indices = inputs(portable_device)
    leaves = [q, kv, torch.randn(5, device=portable_device)]
    weights = loss_weights(q)
    attend = attention_of(kernel, indices)
    with deterministic():
        actual = gradients(torch.compile(attend, fullgraph=True, backend="aot_eager"), leaves, weights)
        assert_same_bits(actual, gradients(attend, leaves, weights))


def test_the_operator_describes_itself(kernel):
    q, kv, indices = inputs("cpu")
    results = attention_of(kernel, indices)(q, kv)
    operator = internal(kernel, "_route.sparse_gradients_operator").sparse_gradients
    torch.library.opcheck(operator, (q, kv, indices, None, *results, *loss_weights(q), 0.2))


def test_flops_are_counted(kernel):
    q, kv, indices = inputs("cpu")
    out, _ = attention_of(kernel, indices)(q.requires_grad_(), kv)
    with FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert counter.get_total_flops() == 2 * 3 * 5 * 20 * (3 * 24 + 2 * 16)


def training_step(kernel, queries, keys, listed):
    q, kv, indices = inputs("cuda", queries, heads=128, keys=keys, listed=listed, dim=576)
    weights = loss_weights(q, 512)
    return (q, kv, indices), lambda: gradients(attention_of(kernel, indices, 512), [q, kv], weights)


@ORDERS
def test_training_beside_a_busy_process(kernel, gpu_path, ordered):
    _, step = training_step(kernel, queries=300, keys=8192, listed=1024)
    same = torch.equal if ordered else lambda result, expected: torch.allclose(result, expected, rtol=2**-6, atol=1e-4)
    with deterministic(ordered):
        assert disturbed_runs(step, same, repeats=100) == 0


@ORDERS
def test_a_graph_follows_its_inputs(kernel, gpu_path, ordered):
    (q, _, indices), step = training_step(kernel, queries=8, keys=8192, listed=200)
    with deterministic(ordered):
        step()
        graph, replayed = capture(step)
        q.normal_()
        indices.random_(-4000, 8192)
        graph.replay()
        torch.testing.assert_close(replayed, step())


@ORDERS
def test_scratch_memory_is_bounded(kernel, gpu_path, ordered):
    (q, kv, _), step = training_step(kernel, queries=1024, keys=8192, listed=2048)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with deterministic(ordered):
        step()
    results = 2 * q.nbytes + 3 * kv.nbytes  # The output and the gradients, with the fp32 sums.
    assert torch.cuda.max_memory_allocated() - before <= results + 2**29


def test_rows_past_2_to_the_31_elements(kernel, gpu_path):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of GPU memory")
    q, kv, indices = inputs("cuda", heads=16, dim=576)
    first = 2**31 // 576 + 1
    long_kv = kv.new_empty(first + len(kv), 576)
    long_kv[first:] = kv
    weights = loss_weights(q, 512)
    expected = gradients(attention_of(kernel, indices, 512), [q, kv], weights)
    moved = torch.where(indices < 0, indices, indices + first)
    grad_q, grad_kv = gradients(attention_of(kernel, moved, 512), [q, long_kv], weights)
    torch.testing.assert_close((grad_q, grad_kv[first:]), expected)


def test_each_path_takes_its_own_kernels(kernel, gpu_path, request):
    pass_first_use(kernel, "_gpu.sparse_gradients.choose")
    _, step = training_step(kernel, queries=2, keys=100, listed=50)
    prefix = "hopper_" if request.node.callspec.params["gpu_path"] == "hopper" else ""
    assert {f"{prefix}sparse_scores", f"{prefix}sparse_products"} <= kernels_of(step)
