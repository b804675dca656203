"""`out=`: the caller's buffer is written and returned, or refused with nothing written."""

from functools import partial
from itertools import product

import pytest
import torch
from common.loading import internal
from hypothesis import given, settings
from hypothesis import strategies as st
from requests_in_flight import make_batch, spoiled
from support import assert_same_bits, flip, random_qkv, starts
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

FUNCTIONS = ["hydra", "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def make_call(kernel, name, device, dim=16):
    """Return a function of q, k and v, and contiguous tensors for it that all have one shape."""
    qkv = random_qkv(device, batch=2, heads=2, queries=6, keys=6, dim=dim)
    function = getattr(kernel, name)
    if name == "hydra":
        return function, qkv
    qkv = [flip(x).contiguous() for x in qkv]
    if name == "flash_attn_varlen_func":
        offsets = {"cu_seqlens_q": starts([5, 4], device), "cu_seqlens_k": starts([6, 6], device)}
        return partial(function, **offsets, max_seqlen_q=5, max_seqlen_k=6), [x.flatten(0, 1).clone() for x in qkv]
    return function, qkv


def shifted(x, elements=1):
    return x.new_full((x.numel() + elements,), torch.nan)[elements:].view(x.shape)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_buffer_is_the_result(kernel, device, name):
    call, qkv = make_call(kernel, name, device)
    expected, q = call(*qkv), qkv[0]
    wide = spoiled(torch.cat([q, q], -1))
    for out in (spoiled(q), spoiled(q), shifted(q), wide[..., 16:], torch._neg_view(spoiled(q))):
        version = out._version
        assert call(*qkv, out=out) is out
        assert_same_bits(out, expected)
        assert out._version > version
    assert wide[..., :16].isnan().all()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("watched", [False, True])
def test_a_bad_buffer_is_refused_after_a_good_one(kernel, portable_device, name, watched):
    call, qkv = make_call(kernel, name, portable_device)
    q, k, v = qkv
    memory = torch.cat([q.flatten(), q.flatten()])
    late_q, last_q = (memory[start : start + q.numel()].view(q.shape) for start in (q.numel() - 8, q.numel()))
    early = memory[: q.numel()].view(q.shape)
    freed = spoiled(q)
    freed.untyped_storage().resize_(0)
    call(last_q, k, v, out=early)  # These two only touch.
    cases = [
        (ValueError, "must have the output's shape", qkv, spoiled(q)[:1]),
        (ValueError, "must have the output's shape", qkv, spoiled(q).flatten()),
        (TypeError, "must have the output's dtype", qkv, spoiled(q).half()),
        (ValueError, "must be on", qkv, spoiled(q).to("meta")),
        (ValueError, "must not overlap itself", qkv, spoiled(q)[:1].expand(q.shape)),
        (ValueError, "must not overlap itself", qkv, spoiled(q).as_strided(q.shape, (16, *q.stride()[1:]))),
        (ValueError, "must not overlap q", qkv, q),
        *[
            (ValueError, f"must not overlap {letter}", qkv, x.view(q.shape))
            for letter, x in zip("qkv", qkv, strict=True)
        ],
        (ValueError, "must not overlap q", (late_q, k, v), early),
        (ValueError, "must not overlap q", (early, k, v), late_q),
        (ValueError, "must not be a leaf", qkv, spoiled(q).requires_grad_()),
        (ValueError, "has no values", qkv, freed),
    ]
    for error, words, inputs, out in cases:
        kept = [x for x in (*inputs, out) if x is not freed and not x.is_meta]
        before = [x.clone() for x in kept]
        call(*qkv, out=spoiled(q))
        with pytest.raises(error, match=f"^out {words}"):
            if watched:
                with FlopCounterMode(display=False):
                    call(*inputs, out=out)
            else:
                call(*inputs, out=out)
        torch.testing.assert_close(kept, before, rtol=0, atol=0, equal_nan=True)


def test_every_input_is_kept_apart_and_nothing_is_appended(kernel, portable_device):
    batch = make_batch(portable_device, [1, 1], [5, 9], dtype=torch.float32)
    k, v, table = batch.paged(4)
    q, new = batch.q[:, None], torch.randn(2, 2, 1, 2, 16, device=portable_device)
    before, out = k.clone(), spoiled(q)
    inputs = {
        "k": new[0],
        "v": new[1],
        "cache_seqlens": batch.lengths,
        "block_table": table,
        "s_aux": q[0, 0, :, 0] * 1,
    }
    kernel.flash_attn_with_kvcache(q, k.clone(), v.clone(), **inputs, out=out)
    for name, x in inputs.items():
        for step in (1, 2):  # A table with gaps is copied first.
            inside = out.flatten().view(x.dtype)[: step * x.numel() : step].view(x.shape).copy_(x)
            with pytest.raises(ValueError, match=f"^out must not overlap {name},"):
                kernel.flash_attn_with_kvcache(q, k, v, **inputs | {name: inside}, out=out)
    torch.testing.assert_close(k, before, rtol=0, atol=0, equal_nan=True)


def test_slices_of_one_buffer_may_interleave(kernel, device):
    fused = torch.randn(2, 9, 4, 2, 16, device=device, dtype=torch.bfloat16)
    q, k, v, out = fused.unbind(2)
    expected = kernel.flash_attn_func(q, k, v)
    assert_same_bits(kernel.flash_attn_func(q, k, v, out=out), expected)


@settings(max_examples=300)
@given(st.data())
def test_overlap_is_decided_to_the_byte(kernel, data):
    overlap, memory = internal(kernel, "_call.overlap"), torch.zeros(1024, dtype=torch.uint8)

    def draw():
        dims = data.draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), min_size=1, max_size=3))
        shape, strides = zip(*dims, strict=True)
        typed = memory.view(data.draw(st.sampled_from([torch.uint8, torch.float16, torch.int32])))
        x = typed.as_strided(shape, strides, data.draw(st.integers(0, 30)))
        elements = [x.storage_offset() + sum(map(int.__mul__, at, strides)) for at in product(*map(range, shape))]
        return x, [at * x.itemsize + byte for at in elements for byte in range(x.itemsize)]

    def refuses(check, *arguments):
        try:
            check(*arguments)
        except ValueError:
            return True
        return False

    (out, written), (x, read) = draw(), draw()
    assert refuses(overlap.refuse_self_overlap, out) == (len(set(written)) < len(written))
    assert refuses(overlap.refuse_overlap, out, overlap.extent(out), ["x"], [x]) == bool(set(written) & set(read))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_flow_through_the_buffer(kernel, portable_device, name):
    call, qkv = make_call(kernel, name, portable_device)
    leaves, out, grad = [x.requires_grad_() for x in qkv], spoiled(qkv[0]), torch.randn_like(qkv[0])
    with torch.no_grad():
        call(*leaves, out=out)
        call(*leaves, out=out)
    assert call(*leaves, out=out) is out
    assert_same_bits(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(call(*leaves), leaves, grad))


def test_writing_ends_the_history_of_the_buffer(kernel, portable_device):
    call, qkv = make_call(kernel, "hydra", portable_device)
    weight, saved = torch.ones_like(qkv[0], requires_grad=True), spoiled(qkv[0])
    call(*qkv, out=saved)
    loss = (saved * weight).sum()
    call(*qkv, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert not torch.autograd.grad(call(*qkv, out=weight * 2).sum(), weight)[0].any()
    with torch.inference_mode():
        assert_same_bits(call(*qkv, out=spoiled(qkv[0])), saved)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tensors_without_memory(kernel, name):
    call, qkv = make_call(kernel, name, "meta")
    out = spoiled(qkv[0])
    assert call(*qkv, out=out) is out
    with FakeTensorMode():
        call, qkv = make_call(kernel, name, "cpu")
        out = spoiled(qkv[0])
        assert call(*qkv, out=out) is out


@pytest.mark.parametrize(("name", "dynamic"), list(zip(FUNCTIONS, [True, False, True, False], strict=True)))
def test_a_compiled_call_writes_the_buffer(kernel, portable_device, name, dynamic):
    torch._dynamo.reset()
    call, qkv = make_call(kernel, name, portable_device)
    backend = "inductor" if portable_device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *x, out: call(*x, out=out), fullgraph=True, dynamic=dynamic, backend=backend)
    out = spoiled(qkv[0])
    assert compiled(*qkv, out=out) is out
    assert_same_bits(out, call(*qkv))
    if not dynamic:
        q = qkv[0].requires_grad_()
        compiled(*qkv, out=out)
        assert_same_bits(*(torch.autograd.grad(x.sum(), q) for x in (out, call(*qkv))))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_refuses_a_buffer_that_overlaps_an_input(kernel, dynamic):
    def attend(q, k, v, out):
        return kernel.hydra(q, k, v, out=out)

    def compiled(function):
        torch._dynamo.reset()
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")

    memory = torch.randn(1, 2, 6, 4, 16)
    q, k, v, out = memory.unbind(3)
    before = memory.clone()
    with pytest.raises(Exception, match="out must not overlap k,"):  # Dynamo wraps the error in one of its own.
        compiled(attend)(q, k, v, k[:])
    with pytest.raises(Exception, match="out must not overlap v,"):
        compiled(lambda q, k, v: attend(q, k, v, v[:]))(q, k, v)
    traced_apart = compiled(attend)
    traced_apart(q, k, v, memory.clone()[:, :, :, 3])
    with pytest.raises(ValueError, match="out must not overlap k,"):
        traced_apart(q, k, v, k[:])
    with pytest.raises(ValueError, match="out must not overlap itself"):
        compiled(attend)(q, k, v, torch.zeros(q.shape).as_strided(q.shape, (192, 16, 16, 1)))
    assert_same_bits(memory, before)
    expected = kernel.hydra(q, k, v)
    assert_same_bits(compiled(lambda x: attend(*x.unbind(3)))(memory), expected)
    assert_same_bits(out, expected)
    assert_same_bits(compiled(lambda q, k, v: attend(q.clone(), k, v, q))(q.clone(), k, v), expected)


def test_the_operator_declares_what_it_writes(kernel):
    types, operators = internal(kernel, "_call.arguments"), internal(kernel, "_route.operators")
    q, k, v = random_qkv("cpu", queries=3, keys=8, dim=16)
    options = types.Options(softmax_scale=0.1, return_lse=True)
    torch.library.opcheck(operators.attention_into, (q, k, v, *types.Extras(out=q * 0), *options))


def test_a_compiled_step_appends_and_writes_the_buffer(kernel):
    torch._dynamo.reset()
    q, k, v = map(flip, random_qkv("cpu", keys=8, dim=16))

    def step(k_cache, v_cache, out):
        kernel.flash_attn_with_kvcache(q, k_cache, v_cache, k[:, :1], v[:, :1], cache_seqlens=3, out=out)

    compiled, eager = ([k.clone(), v.clone(), spoiled(q)] for _ in range(2))
    torch.compile(step, fullgraph=True, backend="aot_eager")(*compiled)
    step(*eager)
    assert_same_bits(compiled, eager)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "export", "jit"])
def test_a_graph_that_was_traced_without_gradients_has_them(kernel, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")

    class Layer(torch.nn.Module):
        def forward(self, q, k, v, out):
            return kernel.hydra(q, k, v, out=out)

    q, k, v = random_qkv("cpu", queries=3, keys=8, dim=16)
    example = q, k, v, spoiled(q)
    if tracer == "export":
        traced = torch.export.export(Layer(), example).module()
    else:
        traced = torch.jit.trace(Layer(), example) if tracer == "jit" else make_fx(Layer())(*example)
    out = spoiled(q)
    traced(q.requires_grad_(), k, v, out)
    assert_same_bits(*(torch.autograd.grad(x.sum(), q) for x in (out, kernel.hydra(q, k, v))))
