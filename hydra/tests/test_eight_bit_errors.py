"""What `precision="fp8"` refuses."""

import pytest
import torch
from requests_in_flight import make_batch
from support import FP8, flip, random_qkv
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.mark.parametrize("precision", ["FP8", "int8", "", 8, True, FP8, ["fp8"]], ids=repr)
def test_another_precision(kernel, precision):
    for function in (kernel.hydra, kernel.flash_attn_func):
        with pytest.raises(ValueError, match=r'^precision must be None or "fp8"'):
            function(*random_qkv("cpu", heads=2, queries=2, keys=2), precision=precision)


@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": torch.ones(1, dtype=torch.bool)},
        {"alibi_slopes": torch.ones(4)},
        {"batch_invariant": True},
        {"dropout_p": 0.1},
        {"sink_tokens": 2, "sliding_window": 9},
        {"softcap": 30.0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_it_lacks(kernel, options):
    with pytest.raises(NotImplementedError, match=f'^{next(iter(options))} is not implemented with precision="fp8"'):
        kernel.hydra(*random_qkv("cpu"), precision="fp8", **options)


def test_pages(kernel):
    batch = make_batch("cpu", [3], [20], dim=64)
    k, v, table = batch.paged(16)
    with pytest.raises(NotImplementedError, match=r"^block_table is not implemented"):
        kernel.flash_attn_varlen_func(batch.q, k, v, batch.cu_q, batch.cu_k, 3, 20, block_table=table, precision="fp8")


def test_other_dtypes_and_head_dims(kernel):
    q, k, v = random_qkv("cpu")
    with pytest.raises(TypeError, match=r"^q must be bfloat16 or float16 with precision"):
        kernel.hydra(q.float(), k.float(), v.float(), precision="fp8")
    with pytest.raises(TypeError, match=r"^k must be bfloat16 or float16 with precision"):
        kernel.hydra(q, k.to(FP8), v.to(FP8), precision="fp8")
    with pytest.raises(ValueError, match=r"^v must have a head dim of 64 or 128"):
        kernel.hydra(q, k, v[..., :32], precision="fp8")
    with pytest.raises(ValueError, match=r"^q must have a head dim of 64 or 128"):  # It would be padded to 64.
        kernel.flash_attn_func(*(flip(x)[..., :60] for x in (q, k, v)), precision="fp8")


@pytest.mark.parametrize("name", ["hydra", "flash_attn_func"])
def test_gradients(kernel, name):
    def function(q, k, v):
        return getattr(kernel, name)(q, k, v, precision="fp8")

    q, k, v = random_qkv("cpu", heads=2, queries=2, keys=2)
    graph = make_fx(function)(q, k, v)
    v.requires_grad_()
    with torch.no_grad():
        for _ in range(3):  # These leave a guard.
            function(q, k, v)
    for each in (function, graph):
        with pytest.raises(NotImplementedError, match=r'^v requires grad, but precision="fp8" has no backward pass'):
            each(q, k, v)


def test_another_gpu(kernel, interpreter):
    with pytest.raises(
        NotImplementedError, match=r'^precision="fp8" needs a GPU of compute capability 9.0, got one of 8.0'
    ):
        kernel.hydra(*random_qkv("cpu"), precision="fp8")
