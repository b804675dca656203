"""What a ResidentCache refuses, and that it is left as it was."""

import copy
import itertools
import pickle

import pytest
import torch
from common.loading import internal
from resident import make
from support import assert_same_bits, random_qkv
from torch.fx.experimental.proxy_tensor import make_fx

GOOD = {"batch": 1, "kv_heads": 2, "head_dim": 64, "max_tokens": 300, "budget": 200, "device": "cpu"}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("batch", -1, ValueError),
        ("kv_heads", 0, ValueError),
        ("head_dim", 60, ValueError),
        ("head_dim", 264, ValueError),
        ("max_tokens", None, ValueError),
        ("max_tokens", 0, ValueError),
        ("max_tokens", 2**40, ValueError),
        ("max_tokens", 300.0, TypeError),
        ("budget", 143, ValueError),
        ("budget", True, TypeError),
        ("sink_tokens", -1, ValueError),
        ("recent_tokens", 0, ValueError),
        ("page_size", 24, ValueError),
        ("page_size", 512, ValueError),
        ("offload", "no", TypeError),
        ("dtype", torch.float8_e4m3fn, TypeError),
        ("device", "meta", ValueError),
        ("device", "cuda:99", ValueError),
        ("device", "gpu", ValueError),
    ],
)
def test_a_bad_setting_is_named(kernel, name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        kernel.ResidentCache(**GOOD | {name: value})


@pytest.mark.parametrize("budget", [144, 200])
@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("q", lambda q: q[:, :3], ValueError),
        ("q", lambda q: q[0], ValueError),
        ("q", lambda q: None, TypeError),
        ("q", lambda q: q.requires_grad_(), NotImplementedError),
        ("k", lambda k: k.float(), TypeError),
        ("k", lambda k: k[:, :, :1], ValueError),
        ("k", lambda k: k.to("meta"), ValueError),
        ("v", lambda v: v[..., :32], ValueError),
        ("v", lambda v: v.expand(2, -1, -1, -1), ValueError),
        ("lengths", lambda _: [2], TypeError),
        ("lengths", lambda _: torch.ones(1), TypeError),
        ("lengths", lambda _: torch.ones(2).int(), ValueError),
        ("scale", lambda _: float("nan"), ValueError),
        ("softcap", lambda _: -1, ValueError),
        ("sliding_window", lambda _: 0, ValueError),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_appended(kernel, budget, name, change, error):
    cache = kernel.ResidentCache(**GOOD | {"budget": budget})
    arguments = dict(zip("qkv", random_qkv("cpu", queries=2, keys=2), strict=True))
    arguments[name] = change(arguments.get(name))
    for method in (cache.prefill,) if name in ("lengths", "sliding_window") else (cache.prefill, cache.step):
        with pytest.raises(error, match=f"^{name} "):
            method(**arguments)
    assert cache.lengths.tolist() == [0]


@pytest.mark.parametrize("budget", [24, 60])
def test_a_full_row_refuses_the_whole_call(kernel, portable_device, budget):
    q, k, v = random_qkv(portable_device, 2, 2, 1, 11, 100, 16)
    cache, new = make(kernel, k, 100, budget=budget, sink_tokens=4, recent_tokens=20), (k[:, :, :11], v[:, :, :11])
    cache.append(k, v, torch.tensor([10, 90], device=portable_device))
    before = cache.attend(q[:, :, :1])
    for call in (lambda: cache.append(*new), lambda: cache.step(q, *new), lambda: cache.prefill(q, *new)):
        with pytest.raises(ValueError, match="11 tokens to the 90 of row 1, but max_tokens is 100"):
            call()
    assert_same_bits(cache.attend(q[:, :, :1]), before)
    assert cache.lengths.tolist() == [10, 90] and not cache.overflowed.any()
    cache.append(k, v, torch.tensor([90, 10], device=portable_device))
    assert cache.lengths.tolist() == [100, 100]


@pytest.mark.parametrize("budget", [24, 60])
@pytest.mark.parametrize("tokens", [1, 3])
def test_where_nothing_can_raise_a_full_row_gets_nan_until_a_reset(
    kernel, portable_device, monkeypatch, budget, tokens
):
    q, k, v = random_qkv(portable_device, 2, 2, 1, tokens, 100, 16)
    cache = make(kernel, k, 100, budget=budget, sink_tokens=4, recent_tokens=20, offload=True)
    cache.append(k, v, torch.tensor([101 - tokens, 70], device=portable_device))
    monkeypatch.setattr(cache, "_capturing", lambda: True)
    stepped = cache.step(q, k[:, :, :tokens], v[:, :, :tokens])
    assert cache.lengths.tolist() == [101 - tokens, 70 + tokens] and cache.overflowed.tolist() == [True, False]
    for result in (stepped, *cache.attend(q, return_lse=True), cache.prefill(q, k[:, :, :tokens], v[:, :, :tokens])):
        assert result[0].isnan().all() and result[1].isfinite().all()
    cache.reset([0])
    assert not cache.overflowed.any()
    assert cache.step(q, k[:, :, :tokens], v[:, :, :tokens]).isfinite().all()


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("budget", "tokens", "failing"), [(24, 1, 1), (24, 3, 1), (60, 1, 1), (60, 18, 1), (60, 18, 18)]
)
def test_a_step_without_memory_leaves_the_cache_as_it_was(
    kernel, portable_device, monkeypatch, budget, tokens, failing, offload
):
    """Row 0's first new token ends a page, whose huge key would change the index of the pages before it."""
    q, k, v = random_qkv(portable_device, 2, 2, 1, tokens, 130, 16)
    new = k[:, :, -tokens:] * 50, v[:, :, -tokens:]
    cache = make(kernel, k, 200, budget=budget, sink_tokens=4, recent_tokens=20, page_size=4, offload=offload)
    cache.append(k, v, torch.tensor([127, 10], device=portable_device))
    untouched = copy.deepcopy(cache)
    module, calls = internal(kernel, "_route.dispatch"), itertools.count(1)
    attend = module.attend

    def run_out(*arguments):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return attend(*arguments)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(module, "attend", run_out)
        cache.step(q, *new)
    assert cache.lengths.tolist() == [127, 10]
    assert_same_bits(cache.attend(q[:, :, :1]), untouched.attend(q[:, :, :1]))
    assert_same_bits(cache.tokens_read(), untouched.tokens_read())
    retried = q[:, :, :1], *(x[:, :, :1] for x in new)
    assert_same_bits(cache.step(*retried), untouched.step(*retried))


@pytest.mark.parametrize("rows", [[0, 2], -1, [0.0], "0", [True], torch.tensor([True])])
def test_bad_rows_reset_nothing(kernel, rows):
    _, k, v = random_qkv("cpu", batch=2)
    cache = make(kernel, k, 300, budget=200)
    cache.append(k, v)
    with pytest.raises((TypeError, ValueError), match=r"^rows "):
        cache.reset(rows)
    assert cache.lengths.tolist() == [200, 200]


def test_more_queries_than_recent_tokens_need_a_budget_that_covers_them(kernel):
    q, k, v = random_qkv("cpu", queries=129, keys=201)
    cache = kernel.ResidentCache(**GOOD)
    cache.append(k, v)
    with pytest.raises(ValueError, match=r"^q must have at most recent_tokens"):
        cache.attend(q)


def test_it_is_not_pickled_or_traced(kernel):
    cache = kernel.ResidentCache(**GOOD)
    with pytest.raises(TypeError, match="deepcopy"):
        pickle.dumps(cache)
    with pytest.raises(NotImplementedError, match="CUDA graph"):
        make_fx(lambda q: cache.attend(q))(random_qkv("cpu")[0])
