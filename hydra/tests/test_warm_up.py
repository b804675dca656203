"""`warm_up`'s arguments. `test_offline.py` shows that nothing compiles after it."""

import warnings
from itertools import accumulate

import pytest
import torch
from common.loading import forget_calls, internal


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"heads": 0}, ValueError, "heads must be at least 1"),
        ({"page_size": 1.5}, TypeError, "page_size must be an int"),
        ({"dtype": torch.float8_e5m2}, TypeError, "dtype must be bfloat16"),
        ({"kv_dtype": torch.float16}, TypeError, "kv_dtype must be None"),
        ({"kv_heads": 3}, ValueError, "not a multiple of the 3 heads"),
        ({"head_dim": 4096}, ValueError, "head dim"),
        ({"queries": 4}, TypeError, "queries must be a sequence"),
        ({"queries": [1, 0]}, ValueError, "queries must be at least 1"),
        ({"sliding_window": 0}, ValueError, "sliding_window must be at least 1"),
        ({"appends": 1}, TypeError, "appends must be a bool"),
        ({"return_lse": 1}, TypeError, "return_lse must be a bool"),
        ({"sink_dtype": torch.int32}, TypeError, "sink_dtype must be None"),
        ({"softcap": False}, TypeError, "softcap must be a number"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant must be a bool"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
    ],
)
def test_a_bad_argument_is_named(kernel, changes, error, message):
    with pytest.raises(error, match=message):
        kernel.warm_up(
            **{"heads": 4, "kv_heads": 2, "head_dim": 16, "dtype": torch.bfloat16, "device": "cpu"} | changes
        )


def test_the_warning_filters_stay_as_they_were(kernel, monkeypatch):
    def compile_carelessly(*_):
        warnings.simplefilter("ignore", UserWarning)
        return None, None, None

    monkeypatch.setattr(internal(kernel, "_route.dispatch"), "attend", compile_carelessly)
    before = list(warnings.filters)
    kernel.warm_up(4, 2, 16, dtype=torch.bfloat16, device="cpu")
    assert warnings.filters == before


def test_its_calls_run_on_the_device_code(kernel, interpreter, monkeypatch):
    """The interpreter is not safe for threads."""
    monkeypatch.setattr(internal(kernel, "_warm_up"), "MAX_THREADS", 1)
    monkeypatch.setattr(internal(kernel, "_warm_up"), "FULL_HEADS", 1)
    monkeypatch.setattr(internal(kernel, "_warm_up"), "FULL_TOKENS", 8)
    monkeypatch.setattr(internal(kernel, "_gpu.variants"), "MAX_DISTINCT_BATCH", 3)
    attend = internal(kernel, "_route.dispatch").attend
    outputs = []

    def recorded(*arguments):
        outputs.append(attend(*arguments))
        return outputs[-1]

    monkeypatch.setattr(internal(kernel, "_route.dispatch"), "attend", recorded)
    kernel.warm_up(2, 1, 16, dtype=torch.float16, page_size=2, queries=(1, 5), appends=True, indexed=True, device="cpu")
    assert {out.shape[1] for out, *_ in outputs} >= {1, 5}
    assert not any(out.any() for out, *_ in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("head_dim", "kv_dtype"), [(128, None), (128, torch.float8_e4m3fn), (20, None)])
def test_a_server_compiles_nothing_afterwards(kernel, monkeypatch, head_dim, kv_dtype):
    forget_calls(kernel, monkeypatch.setattr)
    kernel.warm_up(32, 8, head_dim, dtype=torch.bfloat16, kv_dtype=kv_dtype)
    compiled = internal(kernel, "_common.compiler").compile_kernel.cache_info
    before = compiled().misses
    cache = torch.ones(1, 16, 8, head_dim, device="cuda", dtype=kv_dtype or torch.bfloat16)
    for requests in ([1], [1] * 300, [3] * 7, [900, 900], [1, 1, 70]):
        batch, queries = len(requests), max(requests)
        q = torch.ones(sum(requests), 32, head_dim, device="cuda", dtype=torch.bfloat16)
        starts = torch.tensor([0, *accumulate(requests)], device="cuda", dtype=torch.int32)
        cached = {"seqused_k": starts[1:] * 0 + 999, "block_table": starts.new_zeros(batch, 63)}
        out = kernel.vllm.flash_attn_varlen_func(q, cache, cache, queries, starts, 999, causal=True, **cached)
        assert (out == 1).all()
        if queries == 1:
            out = kernel.flash_attn_with_kvcache(
                q[:, None], cache, cache, cache_seqlens=cached["seqused_k"], block_table=cached["block_table"]
            )
            assert (out == 1).all()
    assert compiled().misses == before
