"""Bad arguments raise NATTEN's kind of error, which names them."""

import enum
import importlib
from functools import partial

import numpy as np
import pytest
import torch
from support import assert_same_bits, random_inputs

pytestmark = pytest.mark.kernels_ci


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


def good():
    return {
        "query": zeros(2, 6, 8, 4, 16),
        "key": zeros(2, 6, 8, 2, 16),
        "value": zeros(2, 6, 8, 2, 24),
        "kernel_size": 3,
    }


EXTRAS = {"additional_keys": zeros(2, 3, 2, 16), "additional_values": zeros(2, 3, 2, 24)}
STREAMED = {"query": zeros(2, 1, 8, 4, 16), "is_causal": (True, False)}
BAD_NEIGHBORHOODS = [
    ({"kernel_size": (3, 0)}, ValueError, "kernel_size .* axis 1 has 0"),
    ({"kernel_size": (3, 9)}, ValueError, "axis 1 has length 8 and kernel_size 9"),
    ({"dilation": (3, 1)}, ValueError, "axis 0 has length 6 and kernel_size 3 x dilation 3 is 9"),
    ({"stride": (1, 4)}, ValueError, "axis 1 has stride 4 and kernel_size 3"),
    ({"stride": 0}, ValueError, "stride must be at least 1"),
    ({"dilation": -1}, ValueError, "dilation must be at least 1"),
    ({"kernel_size": (3, 3, 3)}, ValueError, "kernel_size .* 2 grid axes, got 3"),
    ({"kernel_size": 3.0}, ValueError, "kernel_size must be an int"),
    ({"kernel_size": (3, 3.0)}, ValueError, "kernel_size must be an int"),
    ({"kernel_size": None}, ValueError, "kernel_size must be an int"),
    ({"kernel_size": "33"}, ValueError, "kernel_size must be an int"),
    ({"kernel_size": [[3], [3]]}, ValueError, "kernel_size must be an int"),
    ({"kernel_size": torch.tensor(3)}, ValueError, "kernel_size must be an int"),
    ({"dilation": True}, ValueError, "dilation must be an int"),
    ({"is_causal": 0}, ValueError, "is_causal must be a bool"),
    ({"is_causal": (False, 0)}, ValueError, "is_causal .* axis 1 has 0"),
    ({"scale": float("nan")}, ValueError, "scale"),
    ({"scale": 1e39}, ValueError, "scale"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a number"),
    ({"kernel_schedule": "fast"}, ValueError, "kernel_schedule"),
    ({"kernel_schedule": 1}, ValueError, "kernel_schedule"),
    ({"kernel_schedule": enum.Enum("KernelSchedule", ["Fast"]).Fast}, ValueError, "kernel_schedule"),
    ({"backend": "hopper-fmha"}, NotImplementedError, "backend"),
    ({"query": None}, TypeError, "query must be a tensor"),
    ({"value": [1.0]}, TypeError, "value must be a tensor"),
    ({"key": zeros(2, 6, 8, 2, 16).to_sparse()}, NotImplementedError, "key must be a dense"),
    ({"query": zeros(2, 4, 16)}, ValueError, "query must have shape"),
    ({"query": zeros(2, 2, 2, 6, 8, 4, 16)}, ValueError, "query must have shape"),
    ({"key": zeros(2, 48, 2, 16)}, ValueError, "key and query .* rank, got 4 and 5"),
    ({"key": zeros(1, 6, 8, 2, 16)}, ValueError, "key and query .* batch size, got 1 and 2"),
    ({"query": zeros(2, 6, 9, 4, 16)}, ValueError, "key and query .* axis 1, got 8 and 9"),
    ({"value": zeros(2, 7, 8, 2, 24)}, ValueError, "value and key .* axis 0, got 7 and 6"),
    ({"key": zeros(2, 6, 8, 2, 8)}, ValueError, "key and query .* head dim, got 8 and 16"),
    ({"value": zeros(2, 6, 8, 4, 24)}, ValueError, "value and key .* heads, got 4 and 2"),
    ({"query": zeros(2, 6, 8, 3, 16)}, ValueError, "query has 3 heads, .* key's 2"),
    ({"value": zeros(2, 6, 8, 2, 0)}, ValueError, "value must have at least"),
    ({"value": zeros(2, 6, 8, 2, 24).half()}, ValueError, "value and query .* dtype"),
    ({"key": zeros(2, 6, 8, 2, 16, device="meta")}, ValueError, "key and query .* device"),
    (
        dict.fromkeys(["query", "key", "value"], zeros(2, 6, 8, 2, 16).int()),
        NotImplementedError,
        "query .* torch.int32",
    ),
    ({**EXTRAS, "additional_keys": None}, ValueError, "must be given together"),
    ({**EXTRAS, "additional_values": None}, ValueError, "must be given together"),
    ({**EXTRAS, "additional_keys": zeros(2, 1, 3, 2, 16)}, ValueError, "additional_keys must have shape"),
    ({**EXTRAS, "additional_keys": zeros(1, 3, 2, 16)}, ValueError, "additional_keys .* batch size, got 1 and 2"),
    ({**EXTRAS, "additional_keys": zeros(2, 3, 4, 16)}, ValueError, "additional_keys .* heads, got 4 and 2"),
    ({**EXTRAS, "additional_values": zeros(2, 3, 2, 16)}, ValueError, "additional_values .* dim, got 16 and 24"),
    ({**EXTRAS, "additional_values": zeros(2, 4, 2, 24)}, ValueError, "additional_values .* tokens, got 4 and 3"),
    ({"rpb": [0.0]}, TypeError, "rpb must be a tensor"),
    ({"rpb": zeros(2, 5, 5)}, ValueError, r"rpb must have shape \[4, 5, 5\]"),
    ({"rpb": zeros(4, 25)}, ValueError, r"rpb must have shape \[4, 5, 5\]"),
    ({"rpb": zeros(4, 5, 5).long()}, ValueError, "rpb must be .* got torch.int64"),
    ({"rpb": zeros(4, 5, 5, device="meta")}, ValueError, "rpb and query .* device"),
    ({"key_padding_mask": True}, TypeError, "key_padding_mask must be a tensor"),
    ({"key_padding_mask": zeros(2, 6, 8)}, ValueError, "key_padding_mask must be a bool tensor"),
    ({"key_padding_mask": zeros(2, 48).bool()}, ValueError, r"key_padding_mask .* here \[2, 6, 8\]"),
    ({"key_padding_mask": zeros(2, 6, 8, device="meta").bool()}, ValueError, "key_padding_mask and query .* device"),
    ({"query": zeros(2, 6, 7, 4, 16)}, ValueError, "axis 1, got 8 and 7. .* only along an axis that is_causal"),
    ({"query": zeros(2, 6, 7, 4, 16), "is_causal": (True, False)}, ValueError, "axis 1, got 8 and 7"),
    ({"query": zeros(2, 7, 8, 4, 16), "is_causal": True}, ValueError, "axis 0, got 6 and 7"),
    ({**STREAMED, "key_padding_mask": zeros(2, 1, 8).bool()}, ValueError, r"key_padding_mask .* here \[2, 6, 8\]"),
    ({"additional_padding_mask": zeros(2, 3).bool()}, ValueError, "additional_padding_mask needs additional_keys"),
    ({**EXTRAS, "additional_padding_mask": [True]}, TypeError, "additional_padding_mask must be a tensor"),
    ({**EXTRAS, "additional_padding_mask": zeros(2, 3)}, ValueError, "additional_padding_mask must be a bool"),
    ({**EXTRAS, "additional_padding_mask": zeros(3).bool()}, ValueError, r"additional_padding_mask .* here \[2, 3\]"),
    ({"grid_sizes": [[6, 8]] * 2}, TypeError, "grid_sizes must be a tensor"),
    ({"grid_sizes": zeros(2, 2)}, ValueError, "grid_sizes must be an integer tensor"),
    ({"grid_sizes": zeros(2, 2).bool()}, ValueError, "grid_sizes must be an integer tensor"),
    ({"grid_sizes": zeros(2).int()}, ValueError, r"grid_sizes .* here \[2, 2\]"),
    ({"grid_sizes": zeros(2, 2, device="meta").int()}, ValueError, "grid_sizes and query .* device"),
    ({"grid_sizes": zeros(2, 2).int(), "kernel_size": 2**29}, ValueError, "kernel_size x dilation must be below"),
    ({"grid_sizes": torch.tensor([[6, 8], [6, 9]])}, ValueError, r"grid_sizes\[1, 1\] must be from 0 to 8"),
    ({"grid_sizes": torch.tensor([[-1, 8], [6, 8]])}, ValueError, r"grid_sizes\[0, 0\] must be from 0 to 6"),
    ({"grid_sizes": torch.tensor([[6, 7]] * 2), "circular": True, "stride": 2}, ValueError, r"sizes\[0, 1\] is 7"),
    ({"circular": 1}, ValueError, "circular must be a bool"),
    ({"circular": (True,)}, ValueError, "circular .* 2 grid axes, got 1"),
    ({"circular": True, "is_causal": (False, True)}, ValueError, "circular and is_causal .* axis 1"),
    ({"circular": True, "stride": 3}, ValueError, "circular axis .* axis 1 has length 8, stride 3"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_NEIGHBORHOODS)
def test_bad_neighborhoods_on_the_cpu(kernel, changes, error, message):
    options = {"rpb": zeros(4, 5, 5), "key_padding_mask": zeros(2, 6, 8).bool(), "circular": True}
    for earlier in (
        {},
        {"kernel_size": (3, 3)},
        {"is_causal": (False, False)},
        EXTRAS,
        options,
    ):  # None may vouch.
        kernel.na2d(**good() | earlier)
    with pytest.raises(error, match=message):
        kernel.na2d(**good() | changes)


def test_kernel_schedule_takes_our_enum_and_nattens(kernel):
    names = ["NonPersistent", "WarpSpecializedCooperative", "WarpSpecializedPingpong"]
    assert [(member.value, member.name) for member in kernel.KernelSchedule] == list(enumerate(names))
    assert importlib.import_module(f"{kernel.__name__}.types").KernelSchedule is kernel.KernelSchedule
    inputs = random_inputs("cpu", (6,))
    for schedule in (*kernel.KernelSchedule, *enum.Enum("KernelSchedule", names, start=0)):
        assert_same_bits(kernel.na1d(*inputs, 3, kernel_schedule=schedule), kernel.na1d(*inputs, 3))
        assert_same_bits(kernel.attention(*inputs, kernel_schedule=schedule), kernel.attention(*inputs))
    function = partial(kernel.na1d, kernel_size=3, kernel_schedule=kernel.KernelSchedule.NonPersistent)
    assert_same_bits(torch.compile(function, fullgraph=True, backend="eager")(*inputs), function(*inputs))


def test_numpy_numbers_are_numbers(kernel):
    inputs = random_inputs("cpu", (6, 6))
    actual = kernel.na2d(*inputs, np.int64(3), (np.int32(2), 1), scale=np.float32(0.5))
    assert_same_bits(actual, kernel.na2d(*inputs, 3, (2, 1), scale=0.5))


def vector(*entries):
    return torch.tensor(entries, dtype=torch.int32)


LENGTHS = {"seqlens_Q": vector(2, 3), "seqlens_KV": vector(3, 4)}
SUMS = {
    "cumulative_seqlen_Q": vector(0, 5),
    "cumulative_seqlen_KV": vector(0, 7),
    "max_seqlen_Q": 5,
    "max_seqlen_KV": 7,
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": zeros(1, 5, 5, 2, 8)}, ValueError, "query must have shape"),
        ({"value": zeros(1, 6, 2, 8)}, ValueError, "value and key .* got 6 and 7"),
        ({"is_causal": 1}, ValueError, "is_causal"),
        ({"backend": "flex-fna"}, NotImplementedError, "backend"),
        ({**LENGTHS, "seqlens_KV": None}, ValueError, "seqlens_KV must be a tensor"),
        ({**LENGTHS, "seqlens_Q": vector(2, 3).long()}, ValueError, "seqlens_Q must be int32"),
        ({**LENGTHS, "seqlens_Q": vector(5)}, ValueError, "equally long, got 1 and 2"),
        ({**LENGTHS, "query": zeros(2, 5, 2, 8)}, ValueError, r"query of shape \[1, tokens"),
        ({"max_seqlen_Q": 5}, ValueError, "cumulative_seqlen_Q must be a tensor"),
        ({**SUMS, "max_seqlen_KV": None}, ValueError, "max_seqlen_KV must be an int"),
        ({**SUMS, "max_seqlen_Q": 6}, ValueError, "max_seqlen_Q .* 5 tokens .* got 6"),
        ({**SUMS, "cumulative_seqlen_Q": vector(0)}, ValueError, "cumulative_seqlen_Q .* at least 2"),
    ],
)
def test_bad_attention(kernel, changes, error, message):
    with pytest.raises(error, match=message):
        kernel.attention(
            **{"query": zeros(1, 5, 2, 8), "key": zeros(1, 7, 2, 8), "value": zeros(1, 7, 2, 8), **changes}
        )


OUT, LSE = zeros(1, 5, 2, 8), zeros(1, 5, 2)


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([OUT], [LSE], "at least two"),
        ([OUT, OUT], [LSE], "lse_tensors must hold"),
        ([OUT[0], OUT[0]], [LSE[0], LSE[0]], r"outputs\[0\] must have shape"),
        ([OUT, OUT[:, 1:]], [LSE, LSE], r"outputs\[1\] must have shape"),
        ([OUT, OUT], [LSE, LSE.mT], r"lse_tensors\[1\] must have shape"),
        ([OUT, OUT.half()], [LSE, LSE], r"outputs\[1\] must be torch.float32"),
        ([OUT, OUT.mT.contiguous().mT], [LSE, LSE], r"outputs\[1\] must be contiguous"),
    ],
)
def test_bad_merges(kernel, outputs, lses, message):
    with pytest.raises(ValueError, match=message):
        kernel.merge_attentions(outputs, lses)


def test_second_derivatives_are_refused(kernel, device):
    q, k, v = (x.requires_grad_() for x in random_inputs(device, (8,)))
    (grad,) = torch.autograd.grad(kernel.na1d(q, k, v, 3).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second-order"):
        (grad.square().sum() + k.sum()).backward()


def test_the_unfused_ops_refuse_transforms(kernel):
    q, k, _ = (x.transpose(1, 2) for x in random_inputs("cpu", (8,)))
    for transformed in (torch.func.grad, torch.func.jacfwd):
        with pytest.raises(NotImplementedError, match="natten's unfused"):
            transformed(lambda q: kernel.functional.na1d_qk(q, k, 3).sum())(q)


@pytest.mark.gpu
def test_fp64_is_refused_on_a_gpu(kernel):
    with pytest.raises(NotImplementedError, match=r"query .* torch\.float64"):
        kernel.na1d(*random_inputs("cuda", (8,), dtype=torch.float64), 3)
