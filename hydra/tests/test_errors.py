"""Bad arguments raise before any launch, naming the argument, even after a good call has been cached."""

import math

import numpy as np
import pytest
import torch
from common.loading import internal
from support import assert_same_bits, random_qkv
from torch.autograd import forward_ad

pytestmark = pytest.mark.kernels_ci

BAD = [
    ("q", TypeError, lambda q: None),
    ("q", TypeError, lambda q: q.double()),
    ("q", TypeError, lambda q: q.int()),
    ("q", TypeError, lambda q: q.to_sparse()),
    ("q", ValueError, lambda q: q[0]),
    ("q", ValueError, lambda q: q.to("meta")),
    ("q", ValueError, lambda q: q[..., :12]),
    ("q", ValueError, lambda q: q[..., :0]),
    ("q", ValueError, lambda q: q.repeat(1, 1, 1, 9)),
    ("q", ValueError, lambda q: q[:, :6]),
    ("k", TypeError, lambda k: k.cpu().float().numpy()),
    ("k", TypeError, lambda k: k.half()),
    ("k", ValueError, lambda k: k[None]),
    ("k", ValueError, lambda k: k[:1]),
    ("k", ValueError, lambda k: k[..., :32]),
    ("k", ValueError, lambda k: k.to("meta")),
    ("v", TypeError, lambda v: v.float()),
    ("v", TypeError, lambda v: v.to_sparse()),
    ("kv_lengths", TypeError, lambda n: n.to_sparse()),
    ("sink_logits", TypeError, lambda s: s.to_sparse()),
    ("v", ValueError, lambda v: v[:, :, 1:]),
    ("v", ValueError, lambda v: v[:, :2]),
    *[("v", ValueError, lambda v, dim=dim: v.repeat(1, 1, 1, 9)[..., :dim]) for dim in (0, 12, 520)],
    ("v", ValueError, lambda v: v.to("meta")),
    ("kv_lengths", TypeError, lambda n: n.tolist()),
    ("kv_lengths", TypeError, lambda n: n.float()),
    ("kv_lengths", TypeError, lambda n: n.bool()),
    ("kv_lengths", ValueError, lambda n: n[:1]),
    ("kv_lengths", ValueError, lambda n: n.to("meta")),
    ("sink_logits", TypeError, lambda s: 0.0),
    ("sink_logits", TypeError, lambda s: s.long()),
    ("sink_logits", ValueError, lambda s: s[:4]),
    ("sink_logits", ValueError, lambda s: s.to("meta")),
    *[("sliding_window", ValueError, lambda _, x=x: x) for x in (0, -1)],
    *[("sliding_window", TypeError, lambda _, x=x: x) for x in (True, 1.0, "1", (1, 0), [1, 0])],
    ("sink_tokens", ValueError, lambda _: -1),
    *[("sink_tokens", TypeError, lambda _, x=x: x) for x in (None, True, 1.0)],
    *[("scale", ValueError, lambda _, x=x: x) for x in (math.nan, math.inf, 1e39)],
    *[("scale", TypeError, lambda _, x=x: x) for x in (True, "1", torch.tensor(1.0))],
    *[("softcap", ValueError, lambda _, x=x: x) for x in (0.0, -1.0, math.nan, math.inf)],
    ("is_causal", TypeError, lambda _: "no"),
    ("batch_invariant", TypeError, lambda _: 1),
    *[(name, ValueError, lambda _: 2.0) for name in ("k_scale", "v_scale")],
    ("attention_chunk", ValueError, lambda _: -1),
    *[("attention_chunk", TypeError, lambda _, x=x: x) for x in (None, True, 8.0)],
    ("dropout_p", ValueError, lambda _: 1.0),
    ("return_lse", TypeError, lambda _: None),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def good(request):
    q, k, v = random_qkv(request.param, batch=2, heads=8, kv_heads=4, keys=10)
    vectors = {"kv_lengths": torch.tensor([3, 9], device=q.device), "sink_logits": torch.zeros(8, device=q.device)}
    return {"q": q, "k": k, "v": v, **vectors, "sliding_window": 1, "sink_tokens": 1, "scale": 1.0}


@pytest.mark.parametrize(("name", "error", "spoil"), BAD)
def test_bad_argument(kernel, good, name, error, spoil):
    kernel.hydra(**good)
    with pytest.raises(error, match=rf"^{name} "):
        kernel.hydra(**{**good, name: spoil(good.get(name))})


def test_too_many_tokens(kernel, good):
    kernel.hydra(**good)
    endless = good["k"][:, :, :1].expand(-1, -1, 2**31, -1)
    with pytest.raises(ValueError, match=r"^k must have at most"):
        kernel.hydra(**{**good, "k": endless, "v": endless})


def test_numpy_scalars_are_numbers(kernel, good):
    assert_same_bits(
        kernel.hydra(**{**good, "sliding_window": np.int64(1), "scale": np.float32(1)}), kernel.hydra(**good)
    )


@pytest.mark.parametrize("name", ["q", "k", "v", "sink_logits"])
def test_forward_mode_is_refused_and_a_cached_call_notices_the_grad_mode(kernel, good, name):
    expected = kernel.hydra(**good)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=rf"^{name} has a tangent"):
        kernel.hydra(**{**good, name: forward_ad.make_dual(good[name], good[name].clone())})
    good[name].requires_grad_()
    for enabled in (True, False, False, True):
        with torch.set_grad_enabled(enabled):
            out = kernel.hydra(**good)
        assert out.requires_grad == enabled
        assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("name", "error", "spoil"),
    [
        ("outputs", ValueError, lambda o, s: ([], [])),
        ("outputs", TypeError, lambda o, s: (None, [s])),
        ("outputs", TypeError, lambda o, s: ([o, 1], [s, s])),
        ("outputs", TypeError, lambda o, s: ([o.double()], [s])),
        ("outputs", TypeError, lambda o, s: ([o, o.half()], [s, s])),
        ("outputs", ValueError, lambda o, s: ([o, o[:1]], [s, s])),
        ("lses", ValueError, lambda o, s: ([o, o], [s])),
        ("lses", ValueError, lambda o, s: ([o], [s.T])),
        ("lses", ValueError, lambda o, s: ([o], [s.to("meta")])),
        ("lses", TypeError, lambda o, s: ([o], [s.half()])),
    ],
)
def test_bad_states(kernel, name, error, spoil):
    with pytest.raises(error, match=rf"^{name}"):
        kernel.merge_states(*spoil(torch.zeros(2, 3, 8), torch.zeros(2, 3)))


def test_an_old_gpu_is_refused(kernel, monkeypatch):
    pytest.importorskip("triton")
    turing = type("Properties", (), {"name": "Tesla T4", "major": 7, "minor": 5})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: turing)
    with pytest.raises(NotImplementedError, match=r"^cuda:99 is a Tesla T4"):
        internal(kernel, "_common.runtime").describe(torch.device("cuda", 99))
