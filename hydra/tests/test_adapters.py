"""The signatures of FlashAttention 3 and vLLM, and FlashAttention 2's packed functions."""

import inspect
from functools import partial

import pytest
import torch
from common.loading import forget_calls, internal
from requests_in_flight import make_batch, spoiled
from support import FP8, assert_right_flash, assert_same_bits, capture, flip, random_qkv, reference, starts

pytestmark = pytest.mark.kernels_ci

TAIL_2 = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
TAIL_3 = (
    "softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None window_size=(-1,-1) "
    "attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None deterministic=False sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_qkvpacked_func": f"qkv {TAIL_2}",
    "flash_attn_kvpacked_func": f"q kv {TAIL_2}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL_2}",
    "flash_attn_varlen_kvpacked_func": f"q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {TAIL_2}",
    "flash3.flash_attn_func": f"q k v {TAIL_3}",
    "flash3.flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q=None max_seqlen_k=None "
    f"seqused_q=None seqused_k=None {TAIL_3}",
    "flash3.flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
}


def find(kernel, name):
    module, _, function = name.rpartition(".")
    return getattr(getattr(kernel, module) if module else kernel, function)


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_arguments(kernel, name):
    parameters = inspect.signature(find(kernel, name)).parameters.values()
    words = [
        str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert " ".join(words) == SIGNATURES[name]


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_packed_functions_and_their_gradients(kernel, portable_device, varlen, stacked):
    qkv = torch.randn(2, 9, 3, 2, 12, device=portable_device, requires_grad=True)
    sinks, cu = torch.randn(2, device=portable_device), starts([9, 9], portable_device)
    x = qkv.flatten(0, 1) if varlen else qkv
    tensors, offsets = ([x], (cu, 9)) if stacked == "qkv" else ([x.select(-3, 0), x.narrow(-3, 1, 2)], (cu, cu, 9, 9))
    function = getattr(kernel, f"flash_attn_{'varlen_' * varlen}{stacked}packed_func")
    out = function(*tensors, *offsets * varlen, 0.0, 0.2, True, (4, 0), 3.0, s_aux=sinks).view(2, 9, 2, 12)
    options = {"scale": 0.2, "window_size": (4, 0), "softcap": 3.0, "sink_logits": sinks}
    expected = flip(reference(*map(flip, qkv.unbind(2)), **options)[0]).float()
    results = [(y, *torch.autograd.grad(y.square().sum(), qkv)) for y in (out, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=f"^{stacked} must have shape"):
        function(*tensors[:-1], tensors[-1].narrow(-3, 0, 1), *offsets * varlen)


def test_flash3_trains(kernel, portable_device):
    qkv = [flip(x).requires_grad_() for x in random_qkv(portable_device, queries=7, keys=20, dim=16)]
    offsets = starts([7], portable_device), starts([20], portable_device)
    expected = kernel.flash_attn_func(*qkv, causal=True)
    for out in (
        kernel.flash3.flash_attn_func(*qkv, None, True),
        kernel.flash3.flash_attn_varlen_func(*qkv, None, None, causal=True),
        kernel.flash3.flash_attn_varlen_func(*(x[0] for x in qkv), *offsets, 7, 20, causal=True)[None],
    ):
        torch.testing.assert_close(
            *((x, *torch.autograd.grad(x.sum(), qkv, retain_graph=True)) for x in (out, expected))
        )


@pytest.mark.parametrize("missing", [None, "q_descale", "k_descale"])
def test_an_fp8_q_takes_its_scale(kernel, device, missing):
    q, k, v = (flip(x).to(FP8) for x in random_qkv(device, batch=2, queries=5, keys=40, dim=32))
    scales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2, device=device) + 0.5, strict=True))
    scales.pop(missing, None)
    result = kernel.flash3.flash_attn_func(q, k, v, **scales, causal=True, return_attn_probs=True)
    k_scale = scales.get("q_descale", 1) * scales.get("k_descale", 1)
    assert len(result) == 2
    assert_right_flash(result, q.bfloat16(), k, v, k_scale=k_scale, v_scale=scales["v_descale"])


def test_flash3_appends_as_flash2_does(kernel, portable_device):
    q, k, v = map(flip, random_qkv(portable_device, batch=2, queries=2, keys=12, dim=16))
    angles, caches = torch.rand(2, 12, 4, device=portable_device), [[k.clone(), v.clone()] for _ in range(2)]
    new = k[:1, :2], v[:1, :2]
    out = kernel.flash3.flash_attn_with_kvcache(q[:1], *caches[0], *new, None, *angles, 5, causal=True)
    assert_same_bits(out, kernel.flash_attn_with_kvcache(q[:1], *caches[1], *new, *angles, 5, causal=True))
    assert_same_bits(*caches)


@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_with_kvcache", "flash3.flash_attn_func"])
def test_a_window_may_be_none_or_tensors(kernel, portable_device, name):
    call = partial(find(kernel, name), *map(flip, random_qkv(portable_device, queries=4, keys=20, dim=16)))
    assert_same_bits(call(window_size=None), call())
    window = torch.tensor([0, 1], device=portable_device)
    left = window[0]
    for size in (3, -1, 5):
        window[0] = size  # The same tensor must not find the call that it led to before.
        for given in (window, (left, 1), [window[:1], window[1]]):
            assert_same_bits(call(window_size=given), call(window_size=(size, 1)))


def test_a_compiled_window_is_read_when_the_graph_runs(kernel):
    torch._dynamo.reset()
    qkv = [flip(x) for x in random_qkv("cpu", queries=4, keys=20, dim=16)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(kernel.flash3.flash_attn_func, fullgraph=True, backend="aot_eager")
        for left in (3, -1, 2**40):
            expected = kernel.flash_attn_func(*qkv, window_size=(left, 0))
            assert_same_bits(compiled(*qkv, window_size=(torch.tensor(left), 0)), expected)


def served(kernel, name, device="cpu"):
    """Return a batch in FP8, and a function with good arguments for it."""
    batch = make_batch(device, [1, 3], [9, 5], dtype=FP8)
    k, v, table = batch.paged(4)
    arguments = {"q": batch.q, "cu_seqlens_q": batch.cu_q, "max_seqlen_q": 3, "causal": True, "out": spoiled(batch.q)}
    arguments |= {f"{letter}_descale": torch.ones(2, 2, device=device) for letter in "qkv"}
    if name == "flash3.flash_attn_with_kvcache":
        arguments |= {"k_cache": k, "v_cache": v, "page_table": table, "cache_seqlens": batch.lengths}
    else:
        arguments |= {"k": k, "v": v, "seqused_k": batch.lengths, "cu_seqlens_k": None, "max_seqlen_k": 9}
        arguments["block_table" if name.startswith("vllm") else "page_table"] = table
    return batch, find(kernel, name), arguments


SERVING = VLLM, CACHED, VARLEN = [
    "vllm.flash_attn_varlen_func",
    "flash3.flash_attn_with_kvcache",
    "flash3.flash_attn_varlen_func",
]
LACKING = {
    VLLM: "output_scale cp_world_size cp_rank cp_tot_seqused_k mask_mod aux_tensors "
    "block_sparse_tensors aux_tensor_leading_dims dynamic_causal gather_kv_indices gather_kv_valid_length",
    CACHED: "rotary_seqlens",
    VARLEN: "seqused_q",
}
BAD = [
    *[(f"{x}_descale", ValueError, lambda x: x[:1]) for x in "qkv"],
    *[(f"{x}_descale", ValueError, lambda x: x.to("meta")) for x in "qkv"],
    *[(f"{x}_descale", TypeError, lambda x: x.int()) for x in "qkv"],
    *[(f"{x}_descale", TypeError, lambda x: 1.0) for x in "qkv"],
    ("q", TypeError, lambda x: None),
    ("q", ValueError, lambda x: x[0]),
    ("cu_seqlens_q", TypeError, lambda x: x.tolist()),
    ("out", TypeError, lambda x: x.half()),
    ("out", ValueError, lambda x: x[:3]),
    ("num_splits", ValueError, lambda x: -1),
    ("max_seqlen_q", ValueError, lambda x: -1),
    ("causal", TypeError, lambda x: torch.ones(2).bool()),
    ("return_softmax_lse", TypeError, lambda x: 1),
]


@pytest.mark.parametrize("name", SERVING)
def test_a_bad_or_lacking_argument_is_named(kernel, name):
    _, function, good = served(kernel, name)
    function(**good)
    good["out"].fill_(torch.nan)
    own = [(key, ValueError, lambda x: x[:1]) for key in good if key.endswith(("table", "seqlens", "seqused_k"))]
    own.append(("s_aux" if name == VLLM else "sinks", ValueError, lambda _: torch.zeros(3)))
    lacking = [(key, NotImplementedError, lambda _: 2) for key in LACKING[name].split()]
    for key, error, spoil in BAD + own + lacking:
        with pytest.raises(error, match=f"^{key} "):
            function(**good | {key: spoil(good.get(key))})
    with pytest.raises(ValueError, match=r"^out must not overlap q,"):
        function(**good | {"q": good["out"].view(FP8)[..., :16]})
    assert good["out"].isnan().all()


def test_combinations_that_are_refused(kernel):
    batch, function, good = served(kernel, CACHED)
    new = dict.fromkeys("kv", torch.zeros(2, 2, 2, 16, dtype=torch.bfloat16))
    with pytest.raises(NotImplementedError, match=r"^cu_seqlens_q "):
        function(**good, **new)
    with pytest.raises(NotImplementedError, match=r"^q must not be"):
        function(**good | {"q": batch.q.view(2, 2, 4, 16), "cu_seqlens_q": None, "out": None}, **new)
    with pytest.raises(TypeError, match=r"^q may be .* only if k_cache is"):
        function(**good | {name: good[name].bfloat16() for name in ("k_cache", "v_cache")})
    for name in (VLLM, VARLEN):
        _, function, good = served(kernel, name)
        with pytest.raises(TypeError, match=r"^cu_seqlens_k "):
            function(**good | {"seqused_k": None})


@pytest.mark.parametrize(
    ("name", "num_splits", "invariant"),
    [(VLLM, 0, False), (VLLM, 1, True), (VLLM, 32, False), (CACHED, 1, True), (CACHED, 4, False), (VARLEN, 1, False)],
)
def test_only_a_server_that_asks_for_one_split_gets_it(kernel, monkeypatch, name, num_splits, invariant):
    seen, backend = [], internal(kernel, "_cpu")
    prepare = backend.prepare_forward
    forget_calls(kernel, monkeypatch.setattr)
    monkeypatch.setattr(backend, "prepare_forward", lambda *call: seen.append(call[-1]) or prepare(*call))
    _, function, good = served(kernel, name)
    function(**good, num_splits=num_splits)
    assert [(x.batch_invariant, x.num_splits) for x in seen] == [(invariant, int(invariant))]


@pytest.mark.parametrize("name", SERVING)
def test_the_adapters_compile(kernel, name):
    torch._dynamo.reset()
    batch, function, good = served(kernel, name)
    assert torch.compile(function, fullgraph=True, backend="aot_eager")(**good) is good["out"]
    batch.judge(good["out"])


@pytest.mark.parametrize("name", SERVING)
def test_no_value_is_read_on_the_host(kernel, name):
    """A meta tensor has none, so any read would raise, as it would while a CUDA graph is captured."""
    _, function, good = served(kernel, name)
    blind = {key: x.to("meta") if isinstance(x, torch.Tensor) else x for key, x in good.items()}
    assert function(**blind | {"max_seqlen_q": torch.tensor(3, device="meta")}) is blind["out"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", SERVING)
def test_one_graph_serves_another_mix(kernel, name):
    batch, function, good = served(kernel, name, "cuda")
    function(**good)
    graph, out = capture(lambda: function(**good))
    batch.queries, batch.keys = [2, 1], [7, 5]
    good["cu_seqlens_q"].copy_(batch.cu_q)
    good["cache_seqlens" if name == CACHED else "seqused_k"].copy_(batch.lengths)
    good["q_descale"].fill_(0.5)
    graph.replay()
    batch.judge(out, k_scale=good["q_descale"])


def test_combine(kernel, portable_device):
    q, k, v = map(flip, random_qkv(portable_device, batch=2, queries=3, keys=30, dim=16, dtype=torch.float32))
    parts = [slice(0, 11), slice(11, 11), slice(11, 30)]
    states = [kernel.flash3.flash_attn_func(q, k[:, at], v[:, at], return_attn_probs=True) for at in parts]
    outs, lses = map(torch.stack, zip(*states, strict=True))
    combine = partial(kernel.flash3.flash_attn_combine, outs, lses.mT)
    merged, lse = combine()
    assert_right_flash((merged, lse.mT), q, k, v, is_causal=False)
    out = spoiled(q).half()
    assert combine(out, torch.float16)[0] is out
    assert_same_bits([out, combine(out_dtype=torch.float16)[0]], [merged.half()] * 2)
    for error, bad in ((TypeError, out), (ValueError, spoiled(q)[:1]), (ValueError, outs[0])):
        with pytest.raises(error, match=r"^out must"):
            combine(bad)
    with pytest.raises(ValueError, match=r"^lse_partial must have shape"):
        kernel.flash3.flash_attn_combine(outs, lses)
