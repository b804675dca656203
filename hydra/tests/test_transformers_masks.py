"""The plan that is read from a mask gives that mask's attention, on every backend."""

import random

import pytest
import torch
from common.loading import internal

pytest.importorskip("transformers", minversion="5.27")


def random_mask(rng, rows, queries, keys):
    """A causal or full pattern, with some of a window, chunks, a block that sees itself, and padding."""
    key = torch.arange(keys)
    query = torch.arange(queries)[:, None] + rng.choice([keys - queries, rng.randint(0, keys - queries)])
    mask = key <= query if rng.random() < 0.6 else torch.ones(queries, keys, dtype=torch.bool)
    if rng.random() < 0.3:
        start, stop = sorted(rng.sample(range(keys), 2))
        mask = mask | ((key >= start) & (key < stop) & (query >= start) & (query < stop))
    if rng.random() < 0.5:
        mask = mask & ((query - key).abs() < rng.randint(1, 9))
    if rng.random() < 0.3:
        size = rng.randint(1, 15)
        mask = mask & (query // size == key // size)
    mask, side = mask.repeat(rows, 1, 1), rng.choice(["none", "left", "right", "between"])
    for row in mask:
        start, stop = sorted(rng.choices(range(keys + 1), k=2))
        row[:, {"none": slice(0), "left": slice(stop), "right": slice(start, None)}.get(side, slice(start, stop))] = (
            False
        )
    return mask


def eager(q, k, v, mask):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = (q @ k.mT * 0.3).masked_fill(~mask[:, None], torch.finfo(q.dtype).min)
    return (scores.softmax(-1) @ v).transpose(1, 2)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_plan_stands_for_its_mask(kernel, device, request, gradients):
    read_plan = internal(kernel, "_transformers.reading").read_plan
    softmax = internal(kernel, "_transformers.keywords").Softmax(0.3, None, None, False)
    backend, rng = request.node.callspec.params["device"], random.Random(gradients)
    dtype, dim, tolerance = (torch.float16, 128, 2e-2) if backend == "hopper" else (torch.float32, 16, 1e-4)
    for _ in range({"cpu": 300, "interpreter": 6}.get(backend, 40)):
        queries = rng.choice([1, 7, 24, 24])
        mask = random_mask(rng, 3, queries, 24).to(device)
        q, k, v = (torch.randn(3, *size, dim, device=device).to(dtype) for size in ((4, queries), (2, 24), (2, 24)))
        inputs = [x.requires_grad_() for x in (q / 2, k, v)]
        with torch.set_grad_enabled(gradients):
            plan = read_plan(lambda start, stop, mask=mask: mask[:, start:stop], tuple(mask.shape), mask.device)
            results = [[plan.attend(*inputs, softmax).float()], [eager(*(x.float() for x in inputs), mask)]]
        if gradients:
            weights = torch.randn_like(results[1][0]) / 2
            results = [[out, *torch.autograd.grad(out, inputs, weights)] for (out,) in results]
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def test_a_mask_that_would_copy_too_many_keys_has_no_plan(kernel):
    index = torch.arange(2000)
    mask = (index <= index[:, None] | 1)[None]
    read_plan = internal(kernel, "_transformers.reading").read_plan
    assert read_plan(lambda start, stop: mask[:, start:stop], (1, 2000, 2000), mask.device) is None


def test_dropout_does_not_depend_on_whether_a_mask_was_read_with_gradients(kernel, portable_device, request):
    read_plan = internal(kernel, "_transformers.reading").read_plan
    for_dropout = internal(kernel, "_transformers.dropout").for_dropout
    softmax = internal(kernel, "_transformers.keywords").Softmax(0.3, None, None, False)
    rng = random.Random(0)
    for _ in range({"cpu": 100, "interpreter": 1}.get(request.node.callspec.params["portable_device"], 20)):
        queries = rng.choice([1, 7, 24, 24])
        mask = random_mask(rng, 3, queries, 24).to(portable_device)
        q, k, v = (torch.randn(3, *size, 16, device=portable_device) for size in ((4, queries), (2, 24), (2, 24)))
        results = []
        for gradients in (False, True):
            with torch.set_grad_enabled(gradients):
                plan = read_plan(lambda start, stop, mask=mask: mask[:, start:stop], tuple(mask.shape), mask.device)
            plan = for_dropout(plan, 24)
            torch.manual_seed(0)
            results.append(plan.attend(q.requires_grad_(), k, v, softmax._replace(dropout_p=0.3)))
        assert torch.equal(*results)
        torch.testing.assert_close(plan.attend(q, k, v, softmax), eager(q, k, v, mask), rtol=1e-4, atol=1e-4)


def test_selected_keys_take_a_bias_and_drop_what_a_band_drops(kernel):
    plans = internal(kernel, "_transformers.plans")
    softmax = internal(kernel, "_transformers.keywords").Softmax(0.3, None, None, False, dropout_p=0.3)
    (q, k, v), bias, ends = torch.randn(3, 2, 4, 9, 16), torch.randn(1, 4, 9, 9), torch.tensor([9, 4]).int()
    results = []
    for plan, shift in ((plans.Band(False, ends=ends, attn_mask=bias), 0), (None, 0), (None, 5)):
        # The second row's four keys are moved back by this many places, and their bias with them.
        keys, values, biases = (torch.stack([x[0], x[-1].roll(shift, dim)]) for x, dim in ((k, 1), (v, 1), (bias, 2)))
        real = torch.stack([torch.arange(9) < 9, (torch.arange(9) < 4).roll(shift)])
        torch.manual_seed(0)
        results.append((plan or plans.select(real)._replace(bias=biases)).attend(q, keys, values, softmax))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def test_a_mask_with_many_gaps_hides_keys_without_copying_them(kernel, monkeypatch):
    reading, rng = internal(kernel, "_transformers.reading"), random.Random(0)
    softmax = internal(kernel, "_transformers.keywords").Softmax(0.3, None, None, False)
    monkeypatch.setattr(reading, "pack", lambda *given: None)
    key = torch.arange(24)
    for _ in range(100):
        queries, end = rng.choice([(24, 24), (7, 24), (7, 15)])
        distance = torch.arange(end - queries, end)[:, None] - key
        window = rng.choice([3, 8, 99])
        real = (torch.rand(3, 1, 24) < 0.7) & (key < end) | (key == end - 1)
        mask = (distance < window) & (distance >= rng.choice([0, 1 - window])) & real
        q, k, v = (torch.randn(3, *size, 16) for size in ((4, queries), (2, 24), (2, 24)))
        plan = reading.read_plan(lambda start, stop, mask=mask: mask[:, start:stop], tuple(mask.shape), mask.device)
        torch.testing.assert_close(plan.attend(q, k, v, softmax), eager(q, k, v, mask))
        other = random_mask(rng, 3, queries, 24)
        plan = reading.read_plan(lambda start, stop, mask=other: mask[:, start:stop], tuple(mask.shape), mask.device)
        if plan is not None:
            torch.testing.assert_close(plan.attend(q, k, v, softmax), eager(q, k, v, other))


def test_a_mask_that_is_built_late_has_the_values_that_were_read(kernel):
    make_mask, rng = internal(kernel, "_transformers.masks").make_mask, random.Random(0)
    for _ in range(200):
        queries = rng.choice([1, 7, 24])
        source = random_mask(rng, 3, queries, 24) if rng.random() < 0.9 else torch.rand(3, queries, 24) < 0.5
        expected = source.clone()
        mask = make_mask(
            batch_size=3, q_length=queries, kv_length=24, mask_function=lambda b, h, q, k, x=source: x[b, q, k]
        )
        source.logical_not_()
        assert torch.equal(mask[:, 0] == 0, expected)
