"""`sharded_na` on gloo processes, against dense attention on the whole grid."""

import random
import re
from itertools import accumulate, combinations, pairwise, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import WINDOW
from common.cluster import Cluster, error_of, moved, traffic
from common.loading import internal
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_inputs, reference, seeded_like

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")

SPLIT = ("query", "key", "value", "key_padding_mask")
HEADER = 24  # bytes
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def cluster(kernel, tmp_path_factory):
    processes = Cluster(kernel, tmp_path_factory)
    yield processes
    processes.stop()


def trainable(call):
    return [name for name, x in call.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]


def train(kernel, group, call, cotangents, device, frozen):
    """On a rank: results and gradients by name, and the traffic of both passes."""
    call = moved(call, device)
    leaves = {name: call[name].requires_grad_() for name in trainable(call) if name not in frozen}
    with traffic() as forward:
        results = kernel.sharded_na(**call, group=group, return_lse=True)
    with traffic() as backward:
        grads = torch.autograd.grad(results, list(leaves.values()), [x.to(device) for x in cotangents])
    assert all(x.is_contiguous() and x.device.type == device for x in results)
    named = zip(["out", "lse", *leaves], [*results, *grads], strict=True)
    return {name: x.detach().cpu() for name, x in named}, forward, backward


def dense(call):
    """Results and gradients in fp64, and the cotangents."""
    leaves = {name: call[name].double().detach().requires_grad_() for name in trainable(call)}
    window = {"grid": call["query"].shape[1:-2]} | {name: call[name] for name in WINDOW if name in call}
    results = reference.masked_attention(
        *(leaves[name] for name in SPLIT[:3]),
        reference.neighborhood_mask(**window),
        call.get("scale"),
        leaves.get("additional_keys"),
        leaves.get("additional_values"),
        reference.position_bias(leaves["rpb"], **window) if "rpb" in call else None,
        call.get("key_padding_mask"),
        call.get("additional_padding_mask"),
    )
    cotangents = seeded_like(results)
    grads = torch.autograd.grad(results, list(leaves.values()), cotangents)
    return dict(zip(["out", "lse", *leaves], [x.detach() for x in (*results, *grads)], strict=True)), cotangents


def slabs(call, lengths, axis=0):
    parts = {name: call[name].split(lengths, 1 + axis) for name in SPLIT if name in call}
    return [call | {name: x[rank] for name, x in parts.items()} | {"axis": axis} for rank in range(len(lengths))]


def rows_needed(call, lengths, axis):
    """By the reference's mask, `[reader, owner]`: how many of the owner's rows the reader's queries see."""
    window = {name: x if isinstance(x := call[name], int) else x[axis] for name in WINDOW if name in call}
    mask = reference.neighborhood_mask([sum(lengths)], **window)
    rows = [[int(part.sum()) for part in queries.any(0).split(lengths)] for queries in mask.split(lengths)]
    return torch.tensor(rows).fill_diagonal_(0)


def check(cluster, call, lengths, axis=0, device="cpu", frozen=()):
    dtype, (expected, (grad_out, grad_lse)) = call["query"].dtype, dense(call)
    cotangents = grad_out.to(dtype), grad_lse.to(torch.promote_types(dtype, torch.float32))
    shares = zip(
        slabs(call, lengths, axis), zip(*(x.split(lengths, 1 + axis) for x in cotangents), strict=True), strict=True
    )
    results, forward, backward = zip(*cluster.run(train, [(*each, device, frozen) for each in shares]), strict=True)

    eps = {torch.float32: 1e-5, torch.float64: 1e-12}.get(dtype, 2 * torch.finfo(dtype).eps)
    assert results[0]["out"].dtype == dtype
    for name in expected.keys() - frozen:
        parts, wanted = [each[name].double() for each in results], expected[name]
        actual = torch.cat(parts, 1 + axis) if name in ("out", "lse", *SPLIT) else sum(parts)
        scale = max([1.0, *wanted.nan_to_num(neginf=0).abs().flatten().tolist()])
        torch.testing.assert_close(actual, wanted, rtol=0, atol=eps * scale, msg=f"{name}: {{}}".format)
    assert [each["out"].shape[1 + axis] for each in results] == lengths

    rows = rows_needed(call, lengths, axis)
    row_bytes = {name: call[name].nbytes // sum(lengths) for name in SPLIT[1:] if name in call}
    there, back = sum(row_bytes.values()), sum(row_bytes[name] for name in ("key", "value") if name not in frozen)
    for rank, (lent, borrowed) in enumerate(zip(rows.sum(0).tolist(), rows.sum(1).tolist(), strict=True)):
        assert vars(forward[rank]) == {"gathered": [HEADER], "sent": lent * there, "received": borrowed * there}
        assert vars(backward[rank]) == {"gathered": [], "sent": borrowed * back, "received": lent * back}
    return forward


def make_call(grid, kernel_size, rpb=False, padding=None, dtype=torch.float64, shapes=(), **options):
    names = *SPLIT[:3], "additional_keys", "additional_values"
    call = dict(zip(names, random_inputs("cpu", grid, dtype=dtype, **dict(shapes)), strict=False))
    if rpb:
        table = [2 * size - 1 for size in kernel_size]
        call["rpb"] = torch.randn(call["query"].shape[-2], *table, dtype=torch.promote_types(dtype, torch.float32))
    if padding is not None:
        call["key_padding_mask"] = torch.rand(call["query"].shape[:-2]) < padding
        if "additional_keys" in call:
            call["additional_padding_mask"] = torch.rand(call["additional_keys"].shape[:2]) < padding
    return call | {"kernel_size": kernel_size} | options


def random_axis(rng, largest):
    """Its length, then the entries of `WINDOW`."""
    window, dilation = rng.randint(1, largest), rng.choice([1, 1, 2, 3][:largest])
    stride, kind = rng.choice([1, rng.randint(1, window)]), rng.choice(["plain", "causal", "circular"])
    length = window * dilation + rng.randint(0, 2 * largest - 4)
    if kind == "circular" and stride > 1:
        length += -length % (stride * dilation)
    return length, window, stride, dilation, kind == "causal", kind == "circular"


def random_lengths(rng, total, ranks):
    cuts = sorted(rng.randint(0, total) for _ in range(ranks - 1))
    return [stop - start for start, stop in pairwise([0, *cuts, total])]


@pytest.mark.parametrize("device", DEVICES)
def test_any_window_on_any_slabs(cluster, device):
    on_cpu = device == "cpu"

    @settings(max_examples=70 if on_cpu else 12)
    @given(st.integers(0, 2**32))
    def run(seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        rank = rng.choice([1, 1, 2, 2, 3])
        axis = rng.randrange(rank)
        grid, *window = zip(
            *(random_axis(rng, 10 - 2 * rank if at == axis else 5 - rank) for at in range(rank)), strict=True
        )
        shapes = {
            "batch": rng.randint(1, 2),
            "heads": 2,
            "kv_heads": rng.randint(1, 2),
            "extras": rng.choice([None, 3]),
        }
        call = make_call(
            grid,
            **dict(zip(WINDOW, window, strict=True)),
            rpb=rng.random() < 0.5,
            padding=rng.choice([None, None, 0.3, 0.9]),
            dtype=torch.float64 if on_cpu else torch.float32,
            shapes=shapes | ({"dim": 4, "v_dim": rng.choice([3, 4])} if on_cpu else {}),
            scale=rng.choice([None, 0.3]),
        )
        check(cluster, call, random_lengths(rng, grid[axis], rng.randint(2, 4)), axis, device)

    run()


@pytest.mark.parametrize("device", DEVICES)
def test_hard_cuts(cluster, device):
    def run(lengths, kernel_size, frozen=(), dtype=torch.float32, **options):
        call = make_call((sum(lengths), 5), (kernel_size, 3), dtype=dtype, **options)
        return [each.received for each in check(cluster, call, lengths, 0, device, frozen)]

    row = 2 * 5 * 2 * 16 * 4  # bytes of keys and values
    assert run([8, 8, 8, 8], 7) == [3 * row, 6 * row, 6 * row, 3 * row]
    assert run([8, 8, 8, 8], 7, is_causal=(True, False)) == [0, 6 * row, 6 * row, 6 * row]
    assert run([8, 8, 8, 8], 7, circular=True) == [6 * row] * 4
    assert run([8, 8, 8, 8], 4, stride=(4, 1)) == [0] * 4  # The windows are blocks.
    assert run([1, 2, 1, 9], 11) == [10 * row, 9 * row, 10 * row, 4 * row]  # Halos are wider than slabs.
    assert run([6, 1, 6], 3, dilation=(4, 1))[1] == 2 * row  # The rows between are not needed.
    assert run([5, 2], 7, circular=True) == [2 * row, 5 * row]  # A row that is seen from both sides travels once.
    assert run([0, 9, 0], 5, circular=True, rpb=True, shapes={"extras": 2}) == [0] * 3
    assert run([9], 5) == [0]
    assert run([4, 5], 5, shapes={"batch": 0}) == [0, 0]
    run([4, 0, 5], 5, frozen=["key"])
    run([4, 0, 5], 5, frozen=["key", "value"])
    run([3, 2, 2, 6], 9, dtype=torch.bfloat16, shapes={"heads": 4, "kv_heads": 2, "v_dim": 32})


def test_every_small_patch_has_the_windows_of_the_whole_axis(kernel):
    patch_of, make_axis = internal(kernel, "_sharded.slabs").patch_of, internal(kernel, "_call.arguments").Axis
    for window, stride, gap, kind, spare in product((2, 3, 4), (1, 2, 3), (1, 2, 3), range(3), (0, 1, 6)):
        total, axis = window * gap + spare, make_axis(window, stride, gap, kind == 1, kind == 2)
        if stride > window or (axis.circular and stride > 1 and total % (stride * gap)):
            continue
        [(_, whole)] = reference.axis_slots([total], None, *axis[:5])
        slots = {}
        for start, stop in combinations(range(total + 1), 2):
            lengths = start, stop - start, total - stop
            patch, starts = patch_of(axis, lengths, 1), [0, *accumulate(lengths)]
            held = dict(zip(patch.slab, range(start, stop), strict=True))
            for owner, (rows, places, picks) in patch.halo.items():
                held |= {place: starts[owner] + rows[pick] for place, pick in zip(places, picks, strict=True)}
            assert patch.length >= window * gap
            if patch.length not in slots:
                [(_, table)] = reference.axis_slots([patch.length], None, *axis[:4], False)
                slots[patch.length] = table.tolist()
            for place, wanted in zip(patch.slab, whole[start:stop].tolist(), strict=True):
                seen = {held[key]: slot for key, slot in enumerate(slots[patch.length][place]) if slot >= 0}
                assert seen == {key: slot for key, slot in enumerate(wanted) if slot >= 0}, (axis, lengths)


def queries_and_keys(kernel, group, call):
    """On a rank: the lengths of the grids that the backend gets."""
    backend = internal(kernel, "_cpu.attention")
    with mock.patch.object(backend, "boxes", wraps=backend.boxes) as boxes:
        kernel.sharded_na(**call, group=group)
    inputs, _ = boxes.call_args.args
    return inputs.q.shape[1], inputs.k.shape[1]


def test_a_rank_computes_only_its_own_queries(cluster):
    calls = slabs(make_call((24,), 7), [8, 8, 8])
    assert cluster.run(queries_and_keys, [(each,) for each in calls]) == [(8, 11), (8, 14), (8, 11)]


def attempt(kernel, group, call, device):
    call = moved(call, device)
    with torch.autocast(device, enabled=call.pop("autocast", False)):
        return error_of(kernel.sharded_na, **call, group=group)


@pytest.mark.parametrize("device", DEVICES)
def test_all_ranks_raise_whichever_is_wrong(cluster, device):
    call = make_call((12, 6), 3, dtype=torch.float32)
    calls, x = slabs(call, [4, 4, 4]), torch.randn(1, 4, 6, 2, 16)

    def refused(ranks, kind, pattern, **changes):
        errors = cluster.run(
            attempt, [(each | changes if at in ranks else each, device) for at, each in enumerate(calls)]
        )
        assert all(error and error[0] is kind and re.search(pattern, error[1]) for error in errors), errors

    def qkv(x):
        return dict.fromkeys(SPLIT[:3], x)

    for at, (pattern, changes) in enumerate([
        (r"shape of query, but rank 0 has \[1, \*, 5, 2, 16\] and rank 1 has \[1, \*, 6, 2, 16\]", qkv(x[:, :, :5])),
        ("shape of query", qkv(x[:, :, 0])),
        ("shape of key", {"key": x[..., :1, :], "value": x[..., :1, :]}),
        ("shape of value", {"value": x[..., :8]}),
        ("dtype of query", qkv(x.bfloat16())),
        ("value and query must agree in the dtype", {"value": x.half()}),
        ("on axis", {"axis": 1}),
        ("kernel_size", {"kernel_size": (3, 5)}),
        ("stride", {"stride": 2}),
        ("dilation", {"dilation": 2}),
        ("is_causal", {"is_causal": True}),
        ("circular", {"circular": True}),
        ("scale", {"scale": 0.5}),
        ("return_lse", {"return_lse": True}),
        ("autocast", {"autocast": True}),
        ("rpb", {"rpb": torch.zeros(2, 5, 5)}),
        ("additional_keys", {"additional_keys": x[:, 0], "additional_values": x[:, 0]}),
        ("key_padding_mask", {"key_padding_mask": x[..., 0, 0] > 0}),
        ("whether key needs a gradient", {"key": x.clone().requires_grad_()}),
        ("value and key must agree in the length of axis 0", {"key": x[:, :3]}),
        ("key_padding_mask must have shape", {"key_padding_mask": x[:, :3, :, 0, 0] > 0}),
        ("query must have shape", qkv(x[0, 0])),
        ("axis must be", {"axis": 2}),
        ("kernel_size must be at least 1", {"kernel_size": 0}),
    ]):  # fmt: skip
        refused([at % 3], ValueError, pattern, **changes)
    refused([1], ValueError, "rpb must have shape", rpb=torch.zeros(2, 5, 4))  # and not just that the ranks differ
    refused([1], TypeError, "query must be a tensor", query=None)
    refused([2], TypeError, "scale must be a number", scale="1")
    refused([0], TypeError, "keyword argument 'window'", window=3)
    refused([2], NotImplementedError, "takes no grid_sizes", grid_sizes=torch.tensor([[4, 6]]))
    refused([0], NotImplementedError, "sharded_na is not implemented with precision", precision="fp8")
    refused([1], ValueError, "precision must be None", precision="int8")
    refused([1], NotImplementedError, "value must be a dense tensor", value=x.to_sparse())

    everyone = range(3)
    refused(everyone, ValueError, "axis 0 has length 12 and kernel_size 13", kernel_size=(13, 3))
    refused(everyone, ValueError, "multiple of stride x dilation", kernel_size=5, stride=(5, 1), circular=True)
    refused(everyone, NotImplementedError, "query must be bfloat16", **qkv(x.to(torch.int8)))
    refused(everyone, ValueError, "rpb must have shape", rpb=torch.zeros(2, 5, 4))
    refused(everyone, ValueError, "head dim", key=x[..., :8])

    spellings = [{}, {"kernel_size": [3, 3], "stride": None}, {"is_causal": (False, False), "backend": "flex-fna"}]
    assert cluster.run(attempt, [(a | b, device) for a, b in zip(calls, spellings, strict=True)]) == [None] * 3
    check(cluster, call, [4, 4, 4], device=device)  # The group is still in step.


def test_it_needs_a_process_group(kernel):
    with pytest.raises(RuntimeError, match="init_process_group"):
        kernel.sharded_na(*random_inputs("cpu", (4,)), 3)


def with_group(kernel, _, group):
    return error_of(kernel.sharded_na, *random_inputs("cpu", (4,)), 3, group=group)


def test_a_group_must_be_one_of_this_process(cluster):
    outside, wrong = cluster.run(with_group, [(dist.GroupMember.NON_GROUP_MEMBER,), ([0, 1],)])
    assert outside == (ValueError, "group must include this process, which has global rank 1")
    assert wrong == (TypeError, "group must be a process group or None, got list")
